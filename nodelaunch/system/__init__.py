"""Processes, signals, files and the loop that waits for them."""
