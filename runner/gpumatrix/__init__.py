"""A containerised GPU test runner. Of the Python API, only `gpumatrix.nox` is public."""

__version__ = "0.1.0"
