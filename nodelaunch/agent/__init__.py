"""One node's part of a job: its loop, its ranks, and how they are stopped."""
