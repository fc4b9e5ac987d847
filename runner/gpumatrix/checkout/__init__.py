"""Reads the user's checkout, without running any of its code. Start at files.py, which lists it."""
