"""What the jobs that people run have in common."""
