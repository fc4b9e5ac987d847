"""Runs the matrix on other machines: one package for each kind of cluster. Start at slurm/."""
