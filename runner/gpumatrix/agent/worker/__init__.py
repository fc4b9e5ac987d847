"""What a fork server's children run: pytest as the collector, a worker or the controller. Start with main.py."""
