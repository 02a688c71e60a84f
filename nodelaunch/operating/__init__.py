"""A running job and the world outside it: its record, hooks, metrics and requests."""
