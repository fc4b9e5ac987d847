"""One cell's part in a run with --reuse: which tests to leave out, and the pack that the run adds."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec

from gpumatrix.agent.protocol import CollectedMessage, TracedMessage, TracingOptions
from gpumatrix.checkout.files import project_top
from gpumatrix.events.secrets import masker_for
from gpumatrix.events.types import (
    RED,
    Attempt,
    CellEvent,
    CellProblemEvent,
    FinishedEvent,
    GpuUseEvent,
    ImageEvent,
    Outcome,
    PackagesEvent,
)
from gpumatrix.planning.collected import Test
from gpumatrix.planning.shards import units
from gpumatrix.reuse.passes import Case, File, Passes, Situation
from gpumatrix.reuse.records import VERSION, FileRecord, Pack, RecordedTest, Trace
from gpumatrix.reuse.settings import first_difference
from gpumatrix.reuse.store import Store
from gpumatrix.scheduling.ports import Job, ReuseDecision
from gpumatrix.scheduling.timed import rules_of

_CLEAN = (Outcome.PASSED, Outcome.SKIPPED, Outcome.XFAILED, Outcome.UNFIT)
# What stays true of a pass on another day.
_KEPT = (
    "outcome",
    "duration",
    "setup_seconds",
    "message",
    "properties",
    "tolerance",
    "peak_memory_mib",
    "warnings",
    "used_gpu",
    "xpassed",
    "unchecked",
    "might",
)


class CellReuse:
    def __init__(
        self, store: Store, now: Situation, machine: Callable[[str, str], dict[str, str]] | None, *, in_full: bool
    ) -> None:
        """Without `machine`, the tests would run elsewhere, and whatever is there is taken to be as it was."""
        self._store, self._now, self._masker, self._describe_machine = store, now, masker_for(now.matrix), machine
        self._in_full = in_full
        self._passes = Passes(store, now)
        self._entries = [entry.name for entry in now.choice.group.entries]
        self._machine: dict[str, str] = {}
        self._runtime = ""
        self._facts: list[ImageEvent | PackagesEvent | GpuUseEvent] = []
        self._kinds: set[type[CellEvent]] = set()
        self._collected: dict[int, CollectedMessage] = {}
        self._tests: Sequence[Test] = ()
        self._places: Sequence[int] = ()
        self._attempts: dict[int, list[Attempt]] = defaultdict(list)
        self._shared: dict[int, Trace] = {}  # by entry
        self._of_workers: dict[int, list[Trace]] = {}
        self._logs: dict[File, dict[int, int]] = defaultdict(dict)  # how many of each worker's traces count
        self._refusals: dict[File, str] = {}
        self.decision = ReuseDecision({}, frozenset(), {}, 0)

    # Before the tests

    def tracing(self) -> TracingOptions:
        matrix = self._now.matrix
        paths = {path for pack in self._passes.packs for trace in pack.traces for path in trace.stamps}
        top = os.path.relpath(project_top(matrix), matrix.root)
        highest = max(
            self._now.snapshot.digests if self._runtime == "process" else (),
            key=lambda path: path.count("../"),
            default="",
        )
        # A container has only the project, and a process all of the checkout.
        return {"top": max(top, "../" * highest.count("../"), key=lambda path: path.count("..")), "stamp": [*paths]}

    def seconds(self) -> list[dict[str, float]]:
        """Each test's, by entry, for a machine that has no history."""
        records = [record for pack in reversed(self._passes.packs) for record in pack.files]
        tests = ([test for each in records if each.entry == name for test in each.tests] for name in self._entries)
        return [{test.id: test.attempt.duration for test in own} for own in tests]

    def note_machine(self, runtime: str, image: str) -> None:
        self._runtime = runtime
        if self._describe_machine:
            self._machine = self._describe_machine(runtime, image)

    def note_event(self, event: CellEvent) -> None:
        self._kinds.add(type(event))
        if isinstance(event, ImageEvent | PackagesEvent | GpuUseEvent):
            self._facts.append(event)

    def note_collected(self, entry: int, collected: CollectedMessage) -> None:
        self._collected.setdefault(entry, {**collected, "tests": [], "covered": None})

    def likely_reused(self, tests: Sequence[Test]) -> set[int]:
        """Alike in all shards, so it leaves out the machine, the clock, and what the other shards have just added."""
        if self._in_full:
            return set()
        now = self._now.snapshot.digests
        packs = [pack for pack in self._passes.packs if not (pack.sharded and pack.snapshot == now)]
        return set(self._decide(tests, range(len(tests)), lambda *_: None, packs)[0])

    def decide(self, tests: Sequence[Test], places: Sequence[int]) -> ReuseDecision:
        self._tests, self._places = tests, places
        attempts, reasons = self._decide(tests, places, self._check, None)
        files = len(self._by_file(tests, places))
        reused = {} if self._in_full else attempts
        times = {attempt.reused.time for attempt in reused.values() if attempt.reused}
        facts = (fact for pack in self._passes.packs if pack.time in times for fact in pack.facts)
        gpu_use = [GpuUseEvent(f.touched, f.builds, f.cuda) for f in facts if isinstance(f, GpuUseEvent)]
        self.decision = ReuseDecision(reused, frozenset(attempts), reasons, files, gpu_use)
        return self.decision

    def _decide(
        self,
        tests: Sequence[Test],
        places: Sequence[int],
        check: Callable[[Pack, FileRecord], str | None],
        packs: Sequence[Pack] | None,
    ) -> tuple[dict[int, Attempt], dict[File, str]]:
        attempts: dict[int, Attempt] = {}
        reasons: dict[File, str] = {}
        by_file = self._by_file(tests, places)
        for file, own in by_file.items():
            cases = {place: self._case(tests[place]) for place in own if tests[place].settled is None}
            refusal = self._refusal([tests[place] for place in own])
            ids = {case: self._masker.text(tests[place].id) for place, case in cases.items()}
            found = refusal or self._passes.find(file, ids, check, packs)
            if isinstance(found, str):
                reasons[file] = found
            else:
                # Whether a test fits is for this machine to say.
                attempts |= {p: found[case] for p, case in cases.items() if found[case].outcome is not Outcome.UNFIT}
        # Tests that belong together may lie in several files.
        for unit in units(tests, places, "file"):
            files = dict.fromkeys(self._file(tests[place]) for place in unit)
            if running := next((file for file in files if file in reasons), None):
                for file in files:
                    reasons.setdefault(file, f"it runs together with {running[1]}")
        return {p: attempt for p, attempt in attempts.items() if self._file(tests[p]) not in reasons}, reasons

    def _refusal(self, tests: Sequence[Test]) -> str | None:
        if any("coverage" in collected for collected in self._collected.values()):
            return "coverage is measured"
        if any(test.settled and test.settled["outcome"] == "failed" for test in tests):
            return "it cannot be collected"
        return next((test.no_reuse for test in tests if test.no_reuse), None)

    def _check(self, pack: Pack, record: FileRecord) -> str | None:
        if (why := self._passes.too_old(pack)) or self._describe_machine is None:
            return why
        now = self._surroundings(self._entries.index(record.entry) if record.entry in self._entries else -1)
        stamps = (pair for place in record.traces for pair in pack.traces[place].stamps.items())
        changed = (f"{path or 'the set of packages'} changed" for path, stamp in stamps if now.get(path) != stamp)
        return first_difference(pack.machine, self._machine) or next(changed, None)

    def _surroundings(self, entry: int) -> Mapping[str, str]:
        return self._collected[entry].get("surroundings", {}) if entry in self._collected else {}

    def _file(self, test: Test) -> File:
        return self._entries[test.entry], test.file

    def _case(self, test: Test) -> Case:
        return self._masker.text(test.function), test.case

    def _by_file(self, tests: Sequence[Test], places: Sequence[int]) -> dict[File, list[int]]:
        found = defaultdict(list)
        for place in places:
            found[self._file(tests[place])].append(place)
        return found

    # While they run

    def note_attempt(self, test: Test, attempt: Attempt, logs: int) -> None:
        if attempt.worker and not attempt.crowded:
            self._logs[self._file(test)][attempt.worker] = logs
        if attempt.test >= len(self._tests):
            self._refusals[self._file(test)] = "some of its cases exist only on more GPUs"
        if any(rule.fail or rule.timing for rule in rules_of(self._now.choice.group, attempt)):
            self._refusals[self._file(test)] = "it has a timing, or a metric that may fail"
        self._attempts[attempt.test].append(attempt)

    def note_traces(self, entry: int, traced: TracedMessage) -> None:
        shared = self._trace(traced["shared"])
        shared.stamps[""] = self._surroundings(entry).get("", "unknown")
        self._shared[entry] = _joined(self._shared[entry], shared) if entry in self._shared else shared
        self._of_workers |= {int(number): list(map(self._trace, own)) for number, own in traced["workers"].items()}

    def _trace(self, told: object) -> Trace:
        trace, known = msgspec.convert(self._masker.data(told), Trace), self._now.snapshot.digests
        trace.stamps = {path: stamp for path, stamp in trace.stamps.items() if path not in known}
        return trace

    # Afterwards

    def save(self, job: Job, *, is_last: bool) -> None:
        """Of a cell that was interrupted, or had a problem of its own, only the failures are kept."""
        is_sound = FinishedEvent in self._kinds and CellProblemEvent not in self._kinds
        traces: dict[int, tuple[int, Trace]] = {}
        ran = [place for place in self._places if place not in self.decision.attempts]
        if records := list(self._records(ran, traces, is_sound)):
            self._add_pack(job, records, [trace for _, trace in traces.values()], is_sound)
        if is_last:
            self._store.tidy()

    def _add_pack(self, job: Job, records: list[FileRecord], traces: list[Trace], is_sound: bool) -> None:
        now, is_whole = self._now, is_sound and not job.narrowing.filters
        # Only a job can judge these, so no pipeline may do without one.
        is_whole &= not (self._refusal(self._tests) or any("warnings" in each for each in self._collected.values()))
        pack = Pack(
            version=VERSION,
            time=now.snapshot.taken,
            commit=now.snapshot.commit,
            sharded=job.shard[1] > 1,
            only=now.only,
            expressions=self._masker.data(now.expressions),
            settings=now.settings,
            machine=self._machine,
            snapshot=now.snapshot.at_the_end(),
            patterns=sorted({pattern for each in self._collected.values() for pattern in each["patterns"]}),
            visited=sorted({file for each in self._collected.values() for file in each["visited"]}),
            collected=[(self._entries[t.entry], *self._case(t)) for t in self._tests] if is_whole else None,
            traces=traces,
            files=records,
            facts=self._masker.data(self._facts),
            deselected=self._masker.data([test for each in self._collected.values() for test in each["deselected"]]),
        )
        loaded = {path for trace in pack.traces for path in (*trace.loaded, *trace.ran)} & pack.snapshot.keys()
        sources = (source for source in map(now.snapshot.source, loaded) if source is not None)
        self._store.add(now.choice.key, pack, filter(self._is_safe, sources))

    def _is_safe(self, source: bytes) -> bool:
        text = source.decode("utf-8", "surrogateescape")
        return self._masker.text(text) == text

    def _records(self, ran: list[int], traces: dict[int, tuple[int, Trace]], is_sound: bool) -> Iterator[FileRecord]:
        """Adds the traces that they need, each with its place, by its id."""
        for file, places in self._by_file(self._tests, ran).items():
            attempts = [attempt for place in places for attempt in self._attempts[place]]
            last = {attempt.test: attempt for attempt in attempts if not attempt.crowded}
            if any(attempt.outcome in RED and not attempt.crowded for attempt in attempts):
                missed = any(each.outcome in RED and each.test in self.decision.reusable for each in last.values())
                yield FileRecord(*file, refusal="it failed last time", failed=True, missed=missed)
            elif is_sound and all(place in last and last[place].outcome in _CLEAN for place in places):
                own = [self._shared.get(self._tests[places[0]].entry)]
                for worker, count in self._logs[file].items():
                    known = self._of_workers.get(worker, [])
                    own += known[:count] if 0 < count <= len(known) else [None]
                if why := self._refusals.get(file) or _why_not_kept(file[1], own, attempts):
                    yield FileRecord(*file, refusal=why)
                else:
                    numbers = [traces.setdefault(id(each), (len(traces), each))[0] for each in own if each]
                    yield FileRecord(*file, numbers, [self._recorded(place, last[place]) for place in places])

    def _recorded(self, place: int, attempt: Attempt) -> RecordedTest:
        test, kept = self._tests[place], Attempt(**{name: getattr(attempt, name) for name in _KEPT})
        return self._masker.data(RecordedTest(test.id, test.function, test.case, kept))


def _why_not_kept(file: str, traces: Sequence[Trace | None], attempts: Sequence[Attempt]) -> str | None:
    is_seen = any(file in trace.loaded or file in trace.opened for trace in traces if trace)
    if None in traces or (file.endswith(".py") and not is_seen):
        return "the recorder did not see all that it did"
    if any(attempt.leaked or attempt.hidden_skip for attempt in attempts):
        return "the audit has a finding in it"
    return next((why for trace in traces if trace for why in trace.never), None)


def _joined(one: Trace, other: Trace) -> Trace:
    """Of several containers that collected the same tests."""

    def both(mine: object, theirs: object) -> object:
        if isinstance(mine, dict) and isinstance(theirs, dict):
            return mine | {key: both(mine.get(key, value), value) for key, value in theirs.items()}
        return sorted({*mine, *theirs}) if isinstance(mine, list) and isinstance(theirs, list) else mine or theirs

    return msgspec.convert(both(msgspec.to_builtins(one), msgspec.to_builtins(other)), Trace)
