"""Warm starts: standbys and --preload. The agent sees only `ColdStarts`, in starts.py."""
