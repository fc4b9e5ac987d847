"""Reads and checks matrix.yaml. load.py gives the records of model.py; most other files read one key."""
