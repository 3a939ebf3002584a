"""What is remembered of a healthy job: batches, steps, recent ops and their arguments."""
