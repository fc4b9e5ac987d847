"""Runs the matrix on a Slurm cluster."""
