"""`run --watch`: which files were saved, and the rounds that follow. Start at rounds.py."""
