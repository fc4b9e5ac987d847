"""What can become of a test."""

from enum import Enum


class Outcome(str, Enum):
    PASSED = "passed"
    XFAILED = "xfailed"
    SKIPPED = "skipped"
    FLAKY = "flaky"
    WAIVED = "waived"
    UNFIT = "unfit"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    MISSING = "missing"


RED = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT})
NOT_RUN = frozenset({Outcome.SKIPPED, Outcome.UNFIT, Outcome.MISSING})
