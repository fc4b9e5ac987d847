"""What each test took before: read from an earlier report.json, or from a pytest-split durations file."""

from __future__ import annotations

import json
import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpumatrix.errors import UsageError

SIZE_LIMIT = 1 << 30
_NEWEST_REPORT = 1
_FORMS = 'Give a report.json of an earlier run, or a pytest-split file such as {"tests/test_a.py::test_x": 1.5}.'
_TIMED = ("passed", "xfailed", "flaky", "waived", "failed", "crashed", "timeout", "skipped")


@dataclass(frozen=True)
class History:
    anywhere: dict[str, float] = field(default_factory=dict)
    by_session: dict[tuple[str, str, str | None], dict[str, float]] = field(default_factory=dict)

    def durations(self, target: str, group: str, entry: str | None) -> Mapping[str, float]:
        """A test's time on this target, or else its longest anywhere."""
        own = self.by_session.get((target, group, entry))
        return ChainMap(own, self.anywhere) if own else self.anywhere


def load_history(path: Path) -> History:
    if path.is_dir():
        path /= "report.json"
    try:
        if path.stat().st_size > SIZE_LIMIT:
            raise UsageError(f"--history {path} is larger than the limit of 1 GiB. {_FORMS}")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"--history {path} cannot be read: {error.strerror}. {_FORMS}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--history {path} is not JSON ({error}). {_FORMS}") from None
    try:
        if isinstance(content, dict) and isinstance(content.get("results"), list):
            return _from_report(content, path)
        # Old pytest-split wrote a list of pairs.
        return History({str(test): _seconds(value, test) for test, value in dict(content).items()})
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"--history {path} does not hold durations ({error}). {_FORMS}") from None


def _from_report(report: dict[str, Any], path: Path) -> History:
    if report["version"] > _NEWEST_REPORT:
        raise UsageError(f"--history {path} was written by a newer gpumatrix (format {report['version']}). Upgrade.")
    history = History()
    for result in report["results"]:
        if result["outcome"] in _TIMED:
            test, seconds = result["test"], _seconds(result["duration"], result["test"])
            history.by_session.setdefault((result["target"], result["group"], result.get("entry")), {})[test] = seconds
            history.anywhere[test] = max(seconds, history.anywhere.get(test, 0.0))
    return history


def _seconds(value: object, test: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError(f"{test!r} has {value!r}, which is not a number of seconds")
    return float(value)
