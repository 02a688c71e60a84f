"""Launches that another program asks for: through launch(), or under `nodelaunch exec`."""
