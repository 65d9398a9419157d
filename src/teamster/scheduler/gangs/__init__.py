"""Scheduling of gangs: tasks whose ranks all run at once."""
