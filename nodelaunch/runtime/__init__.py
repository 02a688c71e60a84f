"""What an agent and a driver both run on: a front, and behind it a loop with a console."""
