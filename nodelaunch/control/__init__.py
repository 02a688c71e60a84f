"""The messages, and every decision about a job. Nothing here does I/O or reads a clock."""
