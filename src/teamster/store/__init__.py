"""Results and their records, safe on a shared file system."""
