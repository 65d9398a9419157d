"""Commands that run a pipeline and manage its store."""
