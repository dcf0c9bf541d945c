"""What is right, and what is fast enough."""
