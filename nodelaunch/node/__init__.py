"""The supervisor: runs a plan on this node and leaves nothing behind."""
