"""Progress, as it happens."""
