"""What holds for every verdict: on real logs, cut anywhere, and on any sequence of attempts."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.causes.classify import Causes
from gpumatrix.errors import UsageError
from gpumatrix.events.log import read_events
from gpumatrix.events.types import NOT_RUN, RED, Attempt, Outcome
from gpumatrix.history import History
from gpumatrix.matrix.model import Group
from gpumatrix.output.history import with_history
from gpumatrix.reports.html_report import data_pieces
from gpumatrix.reports.json_report import json_pieces
from gpumatrix.scheduling.retries import RetryBudget, RetryCounts
from gpumatrix.verdict.cells import decide
from gpumatrix.verdict.judge import Criteria, judge
from gpumatrix.verdict.runs import read_runs
from support.project import Project

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
SEEN = [outcome for outcome in Outcome if outcome not in (Outcome.FLAKY, Outcome.WAIVED)]
attempts = st.lists(st.builds(Attempt, st.sampled_from(SEEN)), max_size=6)


@pytest.fixture(scope="module")
def shard_logs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("logs"))
    project.suite('@pytest.mark.parametrize("n", range(6))\ndef test_n(n): n or pytest.skip("é")')
    return [project.run("--shard", f"{n}/2", out=str(n)).out / "events.jsonl" for n in (1, 2)]


def merged(*logs):
    return judge([run for log in logs for run in read_runs(read_events(log))], Criteria(merging=True))


def test_a_log_cut_at_any_byte_is_never_green_and_invents_nothing(shard_logs, tmp_path):
    whole = {result.test: result.outcome for result in merged(*shard_logs).results}
    assert (merged(*shard_logs).exit_code, len(whole)) == (0, 6)
    content, cut = shard_logs[1].read_bytes(), tmp_path / "events.jsonl"
    known = 0
    for length in range(len(content) - 1):  # the last newline holds nothing
        cut.write_bytes(content[:length])
        verdict = merged(shard_logs[0], cut)
        present = {result.test: result.outcome for result in verdict.results if result.outcome is not Outcome.MISSING}
        assert (verdict.exit_code, len(verdict.results)) == (3, 6)
        assert present.items() <= whole.items() and len(present) >= known
        known = len(present)
    assert known == 6


def test_a_log_that_lost_any_line_that_matters_is_not_green(shard_logs, tmp_path):
    lines = shard_logs[1].read_bytes().splitlines(keepends=True)
    needed = [
        line
        for line in lines
        if any(b'"event":"%s"' % kind in line for kind in (b"run", b"plan", b"attempt", b"finished", b"end"))
    ]
    assert len(needed) == 7
    for lost in needed:
        (tmp_path / "events.jsonl").write_bytes(b"".join(line for line in lines if line != lost))
        assert merged(shard_logs[0], tmp_path / "events.jsonl").exit_code == 3


def test_the_order_of_the_folders_changes_nothing(shard_logs):
    assert merged(*shard_logs) == merged(*reversed(shard_logs))


@seeded
@given(attempts)
def test_only_a_pass_after_the_last_failure_is_green(tries):
    outcome, _ = decide(tries)
    since_failure = []
    for attempt in tries:
        since_failure = [] if attempt.outcome in RED else [*since_failure, attempt.outcome]
    if any(attempt.outcome in RED for attempt in tries):
        assert outcome in ({Outcome.FLAKY} if Outcome.PASSED in since_failure else RED)
    else:
        assert outcome in ({attempt.outcome for attempt in tries} or {Outcome.MISSING})


@seeded
@given(attempts, st.sampled_from(sorted(NOT_RUN)), st.sampled_from(sorted(RED)))
def test_a_try_that_did_not_run_or_was_crowded_replaces_nothing(tries, idle, red):
    outcome, _ = decide(tries)
    assert decide([*tries, Attempt(red, crowded=True)])[0] is outcome
    if outcome not in NOT_RUN:
        assert decide([*tries, Attempt(idle)])[0] is outcome


@seeded
@given(st.lists(st.floats(0, 600), max_size=200), st.integers(0, 5))
def test_an_outage_takes_under_twice_the_time_plus_a_minute(durations, most):
    retries = RetryCounts(Group("g", retries=most), Causes(), RetryBudget())
    waiting, total = list(range(len(durations))), 0.0
    while waiting:
        again = []
        for test in waiting:
            total += durations[test]
            if retries.grant(test, durations[test], "network", pausing=bool(again)):
                total += 0 if again else retries.pause_for(test)
                again.append(test)
        waiting = again
    assert total < 2 * sum(durations) + 60


def spoilt(value, depth=3):
    """Copies of it, each with one field gone or of another type."""
    yield from (None, "odd", -1, 1e300, float("nan"), [[]], {"odd": None})
    if isinstance(value, dict) and depth:
        for key in list(value)[: 30 if depth > 1 else 2]:
            yield {name: each for name, each in value.items() if name != key}
            yield from (value | {key: odd} for odd in spoilt(value[key], depth - 1))
    elif isinstance(value, list) and value:
        yield from ([odd, *value[1:]] for odd in spoilt(value[0], depth))


def test_a_field_of_another_type_gives_a_report_and_no_better_one(tmp_path):
    stored = Path(__file__).parent / "data/stored/1/run/events.jsonl"
    events = [event for event in map(json.loads, stored.read_text().splitlines()) if event.get("cell", 0) == 0]
    events = list({(event["event"], event.get("outcome") == "failed"): event for event in events}.values())
    events[0]["cells"] = events[0]["cells"][:1]
    events.sort(key=lambda event: event["time"])
    lines, log = [json.dumps(event, separators=(",", ":")) + "\n" for event in events], tmp_path / "events.jsonl"
    for place, event in enumerate(events):
        for odd in spoilt(event):
            log.write_text("".join([*lines[:place], json.dumps(odd, separators=(",", ":")), "\n", *lines[place + 1 :]]))
            try:
                verdict = with_history(merged(log), History())
            except UsageError as error:
                assert "Upgrade gpumatrix" in str(error), odd
                continue
            assert verdict.exit_code != 0 or not verdict.cells or odd["event"] == "run", odd
            json.loads("".join(json_pieces(verdict)), parse_constant=pytest.fail)
            json.loads("".join(data_pieces(verdict)), parse_constant=pytest.fail)
