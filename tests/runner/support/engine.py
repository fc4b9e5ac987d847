"""The Docker Engine that `.ci/engine start DIR` provides. Tests use no other."""

from __future__ import annotations

import os

import pytest

from gpumatrix.images.engine import EngineUnavailable, connect


def require_engine() -> str:
    """The name of a local base image with Python and a working pip. Skips without an engine, but fails in CI."""
    base = os.environ.get("GPUMATRIX_TEST_BASE")
    problem = 'run `eval "$(sudo .ci/engine start DIR)"` to set DOCKER_HOST and GPUMATRIX_TEST_BASE'
    if base and os.environ.get("DOCKER_HOST"):
        try:
            with connect().client() as api:
                if api.images(base):
                    return base
            problem = f"the engine at DOCKER_HOST has no image {base}"
        except EngineUnavailable as error:
            problem = error.reason
    if os.environ.get("CI") == "true":
        pytest.fail(f"no Docker engine: {problem}")
    pytest.skip(f"no Docker engine: {problem}")
