"""The graph of targets, what is outdated, and the run."""
