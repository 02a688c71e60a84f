"""Jobs that outlive the command that started them: submitted to Slurm, or detached."""
