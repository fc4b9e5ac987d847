"""Runs the matrix on a Slurm cluster. Start at commands/submit.py, which calls queue.py and then wait.py."""
