"""Finds jobs and asks them, and starts those that outlive their command: submitted or detached."""
