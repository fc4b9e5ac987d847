"""The append-only log from which every verdict is drawn. docs/results.md describes the format."""
