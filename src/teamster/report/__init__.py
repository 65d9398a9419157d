"""What a run used, and the pages and graphs that show it."""
