"""The ways in: one file for each command, and launch(), through which a program starts ranks."""
