"""Pure functions that decide what runs: which cells (start at selection.py), which tests, and in which shard."""
