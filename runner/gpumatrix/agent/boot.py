"""Starts the agent from this folder, under a name that cannot clash with anything in the image."""

import importlib
import importlib.util
import os
import sys

PACKAGE = "gpumatrix_agent"


def main() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    # Python put this folder first, where its modules would hide the user's.
    sys.path[:] = [path for path in sys.path if os.path.realpath(path) != os.path.realpath(folder)]
    spec = importlib.util.spec_from_file_location(
        PACKAGE, os.path.join(folder, "__init__.py"), submodule_search_locations=[folder]
    )
    assert spec is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    entry_point, *arguments = sys.argv[1:] or ["supervisor.main:main"]
    module, function = entry_point.split(":")
    getattr(importlib.import_module(f"{PACKAGE}.{module}"), function)(*arguments)


if __name__ == "__main__":
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("gpumatrix needs Python 3.9 or later where the tests run, and found " + sys.version.split()[0])
    main()
