"""Write a matrix from its parts, and load it."""

import pytest

from gpumatrix.errors import UsageError
from gpumatrix.matrix.load import load_matrix


def load_text(folder, text):
    path = folder / "matrix.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_matrix(path)


def matrix_text(group="tests: t", target="gpu: hopper", top=""):
    """One target `t` on line 2, one group `g` on line 3, and further keys from line 4."""
    return f"version: 1\ntargets: {{t: {{{target}}}}}\ngroups: {{g: {{{group}}}}}\n{top}\n"


def mistakes_in(folder, text):
    with pytest.raises(UsageError) as caught:
        load_text(folder, text)
    lines = str(caught.value).replace(f"{folder}/", "").split("\n")
    return lines[1:] or lines
