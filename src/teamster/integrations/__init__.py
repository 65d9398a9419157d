"""Lets other libraries run their work as tasks. Each module is imported only once its library is."""
