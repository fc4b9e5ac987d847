"""The append-only log from which every verdict is drawn. Start at types.py, which has each event."""
