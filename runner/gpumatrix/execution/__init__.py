"""Gives the scheduler its jobs, this machine and a journal. Start at loop.py."""
