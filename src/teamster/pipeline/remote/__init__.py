"""The part of a pipeline's run that happens in a slot."""
