"""This machine's GPUs: finding, choosing, leasing and watching them. Start at gpus.py."""
