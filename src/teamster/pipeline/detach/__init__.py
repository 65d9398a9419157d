"""Runs that outlive the process that launched them."""
