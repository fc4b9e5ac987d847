"""Turns a Buildkite pipeline into a matrix. Start at convert.py."""
