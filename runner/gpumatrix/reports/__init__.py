"""The verdict in each format, and a run's progress. Start at files.py."""
