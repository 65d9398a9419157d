"""What runs in the user's threads: `Cluster`, its futures, maps and gangs, pickling, and the way to the scheduler."""
