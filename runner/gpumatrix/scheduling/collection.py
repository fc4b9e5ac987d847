"""Leads one container through a cell's collections, and makes the plan from them."""

from __future__ import annotations

from typing import Any

from gpumatrix.agent.protocol import Message
from gpumatrix.planning.estimates import estimate
from gpumatrix.planning.shards import Plan, plan_shards
from gpumatrix.planning.tests import Test, from_collection, from_commands, stabilise
from gpumatrix.scheduling.ports import Job

_LEAST_KNOWN = 0.1


class Collecting:
    def __init__(self, job: Job) -> None:
        self._job = job
        entries, wanted = job.choice.group.entries, job.narrowing.entries
        # The first entry comes last, so that its session is still open when the tests start.
        self._steps = [at for at in reversed(range(len(entries))) if not wanted or entries[at].name in wanted] or [0]
        self._tests: dict[int, list[Test]] = {}
        self._messages: dict[int, Message] = {}
        self.first_entry = self._steps[-1]

    @property
    def next_entry(self) -> int | None:
        return self._steps[0] if self._steps else None

    def unsafe_files(self, entry: int) -> list[str]:
        """Those whose import ended the process. Once is enough."""
        return [file["id"] for file in self._messages.get(entry, {}).get("files", ()) if "host_oom" in file]

    def collected(self, message: Message) -> None:
        entry = self._steps.pop(0)
        if self._job.choice.group.commands:
            self._tests[entry] = from_commands(self._job.choice.group.commands)
        elif entry in self._tests:
            self._tests[entry] = stabilise(self._tests[entry], from_collection(entry, message))
        else:
            self._tests[entry] = from_collection(entry, message)
            self._messages[entry] = {**message, "tests": None}
            # Only a second process can show which parameters differ from one shard to the next.
            if self._job.shard[1] > 1 and any(test.case for test in self._tests[entry]):
                self._steps.insert(0, entry)

    def give_up_entry(self) -> None:
        self._tests.pop(self._steps.pop(0), None)

    def plan(self) -> Plan:
        group = self._job.choice.group
        tests = self._job.keep([test for entry in sorted(self._tests) for test in self._tests[entry]])
        seconds = estimate(tests, self._job.durations)
        return plan_shards(tests, seconds, group.shard_split, 1 if group.commands else self._job.shard[1])

    @property
    def installed(self) -> Message | None:
        return next((message["installed"] for message in self._messages.values()), None)

    def mismatch(self, plan: Plan) -> str | None:
        """What to say of a history file that is of another project, or names its tests from another folder."""
        given, tests = self._job.durations, [test for test in plan.tests if not test.settled]
        known = sum(test.id in given[test.entry] for test in tests)
        theirs = next((name for durations in given for name in durations), None)
        if theirs is None or known >= _LEAST_KNOWN * len(tests) or self._job.narrowing.filters:
            return None
        return (
            f"--history matches {known:,} of these {len(tests):,} tests, so it is of little use. It has ids such as "
            f"{theirs!r}, and this group has {tests[0].id!r}; ids are relative to the matrix file"
        )

    def particulars(self) -> dict[str, Any]:
        def gathered(key: str) -> list[str]:
            return sorted({item for message in self._messages.values() for item in message[key]})

        found: dict[str, Any] = {key: gathered(key) for key in ("visited", "patterns", "deselected")}
        found["junit"] = sorted({message["junit"] for message in self._messages.values() if message["junit"]})
        if measured := [message["coverage"] for _, message in sorted(self._messages.items()) if "coverage" in message]:
            found["coverage"] = measured
        names = [entry.name for entry in self._job.choice.group.entries]
        if limits := [{"entry": names[at], **m["warnings"]} for at, m in self._messages.items() if "warnings" in m]:
            found["max_warnings"] = limits
        return found
