"""What agents and the coordinator say to each other. Nothing here does I/O."""
