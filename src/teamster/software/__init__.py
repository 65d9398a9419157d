"""Each task's own software. `preparation` makes it ready on the driver, and `activation` applies it in a slot."""
