"""What runs where and when. It reaches the world only through ports.py, and takes its time from a given clock."""
