"""What is particular to Slurm: the batch script, Slurm's commands, and a submitted job's agents."""
