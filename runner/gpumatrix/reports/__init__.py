"""Shows a run's progress, and writes its verdict in each format. Start at formats.py, or terminal.py."""
