"""Combines the coverage that agents measured, reports it and judges its threshold. Start at reports.py."""
