"""Runs as a whole: whether one is live, the claim and the jobs of a detached driver, and how a run's end is told."""
