"""What a driver and its jobs share: their messages, and the files in a run's folder."""
