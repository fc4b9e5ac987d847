"""A file for each command's flow, over three packages that tie the pure rooms to this machine. Start at flow.py."""
