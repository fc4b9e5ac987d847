"""The libraries and pytest plugins that the agent knows by name, and how to tell their code from the suite's."""

from __future__ import annotations

import importlib.util
import re
import sys
from typing import Any, Callable

from .. import processes

# They are slow to import, so a fork server preloads them.
HEAVY = frozenset(
    "accelerate cupy datasets diffusers flax jax jaxlib numba numpy pandas scipy sklearn sympy tensorflow "  # noqa: SIM905
    "timm torch torchaudio torchvision transformers triton".split()
)
END_OF_SESSION = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")
# What they do as a session ends can be done in each forked worker, and needs no other worker's results.
KNOWN_PLUGINS = frozenset(
    "_pytest _hypothesis_pytestplugin anyio flaky gpumatrix_agent pyfakefs pytest_asyncio pytest_benchmark "  # noqa: SIM905
    "pytest_cov pytest_mock pytest_randomly pytest_rerunfailures pytest_run_parallel pytest_timeout "
    "syrupy xdist".split()
)
# They make nothing on import that a worker needs for itself.
SHAREABLE_ON_IMPORT = KNOWN_PLUGINS | HEAVY | {"coverage", "execnet", "filelock", "hypothesis", "pluggy", "psutil"}
REPORT_WRITERS = ("pytest_html", "pytest_jsonreport", "pytest_reportlog")
# They only take down a reporter, which is there, with hooks of its own, only if an option asks for it.
_IDLE_HOOKS = {
    *((package, "pytest_unconfigure") for package in REPORT_WRITERS),
    ("pytest_metadata", "pytest_testnodedown"),
}
PYTEST_FOLDERS = ("/_pytest/", "/pluggy/")
RERUNS = ("rerun", "retried")  # what pytest-rerunfailures and pytest-retry call a failed try
TIMEOUT_ERROR = re.compile(r"Failed: Timeout \(?>[\d.]+s")  # pytest-timeout's
TIMEOUT_BANNER = "+++ Timeout +++"  # in its thread mode, it ends the process itself
# numpy draws a seed for one of these, and then puts the given one in its place.
SEEDED_GENERATOR = re.compile(r"RandomState\((?!\)|None)")


def installed_in(folders: list[str]) -> dict[str, str]:
    """Versions by package. Read from the folders' names: parsing each one's metadata would take a second."""
    packages: dict[str, str] = {}
    for folder in folders:
        for entry in processes.listing(folder):
            stem, _, kind = entry.rpartition(".")
            if kind in ("dist-info", "egg-info") and "-" in stem:
                name, version = stem.split("-")[:2]
                packages.setdefault(name.lower().replace("_", "-").replace(".", "-"), version)
    return dict(sorted(packages.items()))


def origin_of(library: str) -> str | None:
    try:
        return getattr(importlib.util.find_spec(library), "origin", None)
    except (ImportError, ValueError):
        return None


def package_of(frame: Any) -> str:
    """Empty for tests and conftests, whichever package holds them."""
    name = str(frame.f_globals.get("__name__"))
    return "" if is_test_module(name) else name.partition(".")[0]


def is_inside_a_library(frame: Any) -> bool:
    """Whether a heavy one is being imported."""
    while frame is not None:
        if frame.f_code.co_name == "<module>" and package_of(frame) in HEAVY:
            return True
        frame = frame.f_back
    return False


def is_installed_import(frame: Any) -> bool:
    """Whether the module that is being imported is any installed library's."""
    while frame.f_back is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return "-packages/" in frame.f_code.co_filename and bool(package_of(frame))


def is_test_module(name: str) -> bool:
    return any(part in ("tests", "conftest") or part.startswith("test_") for part in name.split("."))


def is_traced() -> bool:
    """By something other than pytest-cov, whose measurement goes on in a fork."""
    current = sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None
    return sys.gettrace() is not None if current is None else not hasattr(current, "survives_forks")


def module_of(implementation: Any) -> str:
    return str(getattr(implementation.function, "__module__", None) or implementation.plugin_name)


def unknown_hooks(config: Any, *names: str) -> list[Any]:
    """The implementations that may do anything. xdist's hooks may have some though it is not installed."""
    return [
        implementation
        for name in names
        for implementation in (getattr(config.hook, name).get_hookimpls() if hasattr(config.hook, name) else ())
        if (package := module_of(implementation).partition(".")[0]) not in KNOWN_PLUGINS
        and (package, name) not in _IDLE_HOOKS
    ]


def intercept(hook: Any, package: str, stand_in: Callable[[Callable[[], Any]], Any]) -> None:
    """`stand_in` is called in the place of a package's implementation, and is given that call to make or leave."""

    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: stand_in(lambda: original(*arguments))

    for implementation in hook.get_hookimpls():
        if module_of(implementation).partition(".")[0] == package:
            implementation.function = around(implementation.function)
