"""The process that has imported pytest, and is forked for each run of it. Start with main.py."""
