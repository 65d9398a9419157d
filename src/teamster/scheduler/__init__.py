"""Decides which task runs where and when. It runs on the driver's event loop, and imports nothing of Dask."""
