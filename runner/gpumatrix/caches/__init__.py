"""Keeps what compilers have built, on this machine or in a folder that travels. Start at cells.py.

agent/compilers.py lists the compilers.
"""
