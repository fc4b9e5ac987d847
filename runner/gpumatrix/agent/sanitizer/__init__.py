"""Runs tests under NVIDIA's compute-sanitizer, one instance for each worker, and charges them with what it finds."""
