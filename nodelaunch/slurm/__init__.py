"""What is particular to Slurm: the batch script, and its commands."""
