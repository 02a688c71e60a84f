"""What to run. Nothing here does I/O: every result is a function of the arguments."""
