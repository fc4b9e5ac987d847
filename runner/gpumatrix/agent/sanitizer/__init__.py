"""Runs tests under NVIDIA's compute-sanitizer, one instance for each worker. Start with tool.py."""
