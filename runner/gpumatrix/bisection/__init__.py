"""`gpumatrix bisect`: the search for the commit or the package that made a test fail. Start at search.py."""
