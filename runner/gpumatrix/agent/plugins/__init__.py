"""What the agent knows of other packages. Start with known_packages.py; pytest_private.py has pytest's private names.

The supervisor and the host import known_packages, gpu_libraries and coverage_data, so those do not import pytest.
"""
