"""Reads and checks matrix.yaml. Start at model.py, which declares its keys; load.py reads a file into those records."""
