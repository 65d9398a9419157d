"""What the rest of a run will take: its time, and the jobs of each pool."""
