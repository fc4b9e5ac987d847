"""For tests of libraries and programs that may not be installed."""

import importlib.util
import os
import shutil

import pytest

IN_CI = os.environ.get("CI") == "true"  # which installs them all, so that a skip would hide a fault
needs_git = pytest.mark.skipif(not (IN_CI or shutil.which("git")), reason="it needs git")


def needs(library):
    return pytest.mark.skipif(importlib.util.find_spec(library) is None, reason=f"{library} is not installed")


def lacking(reason):
    (pytest.fail if IN_CI else pytest.skip)(reason)
