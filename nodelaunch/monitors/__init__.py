"""Evidence about a node and its ranks: stacks, health and GPU memory."""
