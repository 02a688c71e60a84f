"""Flags, typed files and the plan that follows from them. Nothing here does I/O."""
