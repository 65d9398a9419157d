"""Runs a pipeline: submits outdated branches, and records their results."""
