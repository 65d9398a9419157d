"""What runs inside a job: the supervisor and its slots."""
