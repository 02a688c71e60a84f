"""Flags in, a typed spec out: one file a command."""
