"""What the checkout says: its files and commit, its settings for pytest, and what a change concerns."""
