"""Values and the records of how they were made. docs/store.md describes the format."""
