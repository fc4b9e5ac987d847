"""The append-only log from which every verdict is drawn. docs/architecture.md describes the format."""
