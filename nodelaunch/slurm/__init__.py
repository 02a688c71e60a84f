"""Submitting jobs to Slurm, and watching them."""
