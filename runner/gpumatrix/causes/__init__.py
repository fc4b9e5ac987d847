"""Names the cause of a failure from its text. Start at classify.py; a new cause goes in patterns.yaml."""
