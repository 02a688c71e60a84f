"""What happened, and how to say it."""
