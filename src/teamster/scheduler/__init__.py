"""Decides which task runs where and when, and how many jobs are wanted. `scheduler.py` is the way in."""
