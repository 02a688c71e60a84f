"""The coordinator and its policies. Nothing here does I/O or reads a clock."""
