"""Works out a pipeline's branches, and which of them are outdated."""
