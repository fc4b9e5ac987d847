"""Runs the matrix on other machines."""
