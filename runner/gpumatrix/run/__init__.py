"""The commands' flows, and what ties the pure rooms to this machine. Start at flow.py."""
