"""Pipelines: the graph, what is outdated, and the run."""
