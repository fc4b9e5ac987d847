"""Starts the agent in an image: docker.py, apptainer.py and process.py. Start at interface.py."""
