"""For the costly variants of a test whose main case is in the default run."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


# Where the container plays little part in what is tested.
SLOW_IN_DOCKER = pytest.mark.parametrize("anywhere", ["process", slow("docker")], indirect=True)
