"""The pytest plugin that makes the small changes itself, and registers the larger adapters."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from ..hooks import as_without_xdist, intercept
from ..protocol import Message
from .dependencies import Dependencies
from .max_warnings import WarningCount, limit_of
from .snapshots import Snapshots


class Adapters:
    def __init__(self, spec: Message) -> None:
        self._spec = spec
        self.notices: list[str] = []
        self.warnings: WarningCount | None = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, None]:
        self._agree_on_seeds(config.option)
        intercept(config.hook.pytest_configure, "pytest_benchmark", as_without_xdist)  # or it would time nothing
        intercept(config.hook.pytest_sessionstart, "syrupy", as_without_xdist)  # or it would leave lock files
        # Where xdist is installed, it would start a thread for xdist's workers, and so rule out forking.
        if reruns := sys.modules.get("pytest_rerunfailures"):
            vars(reruns)["HAS_PYTEST_HANDLECRASHITEM"] = False
        yield

    def _agree_on_seeds(self, options: Any) -> None:
        """Each process would draw its own, and collect other cases where parameters are random."""
        seed = self._spec["seed"]
        if getattr(options, "randomly_seed", None) == "default":
            options.randomly_seed = seed
            self.notices.append(f"using --randomly-seed={seed}")
        if str(getattr(options, "random_order_seed", None)).startswith("default:"):
            options.random_order_seed = f"default:{seed}"
            if options.random_order_enabled or not options.random_order_bucket.startswith("default:"):
                self.notices.append(f"using --random-order-seed={seed}")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config, spec = session.config, self._spec
        if (limit := limit_of(config)) is not None:
            self.warnings = WarningCount(config, limit)
            config.pluginmanager.register(self.warnings)
        if hasattr(config, "_syrupy"):
            sees_every_file = spec["only"] is None and not spec["unsafe_files"]
            config.pluginmanager.register(Snapshots(config, sees_every_file=sees_every_file))
        if plugin := sys.modules.get("pytest_dependency"):
            ledger = os.path.join(spec["scratch"], f"dependencies-{spec['entry']}")
            config.pluginmanager.register(Dependencies(plugin, ledger))
