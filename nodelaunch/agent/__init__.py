"""One node's part of a job: the agent, its supervisor and its ranks."""
