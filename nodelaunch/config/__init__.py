"""Flags and typed files, read into specs. Nothing here does I/O."""
