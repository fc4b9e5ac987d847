"""Scripts that an image's own Python runs, in a container and in a process alike. Their bytes count for its address.

They need only the standard library of Python 3.9, and travel as the package `inside`.
"""
