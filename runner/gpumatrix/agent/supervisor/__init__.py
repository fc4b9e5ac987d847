"""The agent's first process. It imports neither pytest nor the user's code. Start with main.py."""
