"""What runs inside a container. Standard library and pytest only, Python 3.9+, relative imports only."""
