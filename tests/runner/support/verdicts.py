"""Verdicts built by hand, for the tests of the reports."""

import re
import shlex
from collections import Counter

from gpumatrix.errors import ExitCode
from gpumatrix.events.types import RED, Attempt, Outcome
from gpumatrix.verdict.model import (
    CellStatus,
    CellVerdict,
    Finding,
    FindingKind,
    GpuInfo,
    Result,
    RunInfo,
    RunStatus,
    Verdict,
)

H100 = GpuInfo("GPU-1111", "NVIDIA H100 80GB HBM3", "9.0", 81559, "580.10", "node1")
L4 = GpuInfo("GPU-2222", "NVIDIA L4", "8.9", 23034, "580.10", "node2")
HOSTILE = (
    "</script>|`` ` @name <b>&amp;]]> \x1b[2J\x1b]0;title\x07\x00\x9b\udc80\ud800\uffff\u202e ##[error]x\n"
    "::error::x\n  ::warning::x\r::notice::x\n--- head\n+++ head\n```\n# title \\|"
)
TRACEBACK = """\
    def test_merge(ranks):
        merged = merge(shards(ranks))
>       assert error(merged) < 0.01
E       assert 0.25 < 0.01

tests/dcp/test_merge.py:41: AssertionError"""


def attempt(outcome="failed", *, started=1_700_000_000.0, duration=0.5, **fields):
    return Attempt(Outcome(outcome), time=started + duration, duration=duration, **fields)


def result(test, outcome="passed", *, target="hopper", group="dcp", traceback=None, log=None, **fields):
    if "attempts" not in fields and outcome not in ("missing", "unfit"):
        tried = "failed" if outcome == "waived" else outcome
        told = {key: fields.get(key) for key in ("cause", "message")}
        fields["attempts"] = (attempt(tried, traceback=traceback, log=log, **told),)
    fields.setdefault("repro", shlex.join(["gpumatrix", "run", "--target", target, "--group", group, "--test", test]))
    return Result(target, group, fields.pop("entry", None), test, Outcome(outcome), **{"duration": 0.5, **fields})


def passes(count, **fields):
    return [result(f"tests/test_ok.py::test_ok[{number}]", **fields) for number in range(count)]


def cell(target, group, status, reason=None, **fields):
    return CellVerdict(target, group, CellStatus(status), reason, **fields)


def verdict(results=(), cells=(), **fields):
    """A cell is added for each target and group that has results and is not among `cells`."""
    counts = {}
    for each in results:
        counts.setdefault((each.target, each.group), Counter())[each.outcome] += 1
    cells = list(cells)
    given = {(each.target, each.group) for each in cells}
    for (target, group), count in counts.items():
        if (target, group) not in given:
            status = "failed" if RED & set(count) else "incomplete" if Outcome.MISSING in count else "passed"
            gpus = {"cpu": (), "ada": (L4,)}.get(target, (H100,))
            cells.append(cell(target, group, status, counts=count, seconds=62.0, gpus=gpus, runtime="docker"))
    statuses = {each.status for each in cells}
    if CellStatus.FAILED in statuses:
        status, code = RunStatus.FAILED, ExitCode.FAILED
    elif CellStatus.INCOMPLETE in statuses or fields.get("problems"):
        status, code = RunStatus.INCOMPLETE, ExitCode.INCOMPLETE
    else:
        status, code = RunStatus.PASSED, ExitCode.GREEN
    defaults = {
        "status": status,
        "exit_code": code,
        "targets": tuple(sorted({each.target for each in cells})),
        "groups": tuple(sorted({each.group for each in cells})),
    }
    return Verdict(cells=tuple(cells), results=tuple(results), **{**defaults, **fields})


def green():
    absent = [
        cell(target, group, "unavailable", f"needs compute capability {needs}; this host has 9.0")
        for target, needs, groups in (("ada", "8.9", ["language"]), ("blackwell", "10.0", ["language", "dcp"]))
        for group in groups
    ]
    optional = [cell(target, "pretrained", "deselected", "optional") for target in ("ada", "hopper", "cpu")]
    results = [
        *passes(118, group="language"),
        result("tests/test_moe.py::test_fp4", "skipped", group="language", message="needs capability 10.0"),
        *passes(24),
        *passes(20, target="cpu"),
        *passes(40, target="cpu", group="language"),
    ]
    audit = (Finding(FindingKind.NEVER_RAN, "tests/test_moe.py::test_fp4", "skipped: needs capability 10.0"),)
    return verdict(results, absent + optional, audit=audit, targets=("ada", "hopper", "blackwell", "cpu"))


def red():
    reset = {"cause": "network", "message": "ConnectionResetError: [Errno 104] Connection reset by peer"}
    results = [
        *passes(20),
        *passes(40, target="ada", group="language"),
        *(
            result(
                f"tests/dcp/test_merge.py::test_merge[{ranks}]",
                "failed",
                message=f"assert 0.{ranks}5 < 0.01",
                traceback=TRACEBACK,
                log=f"logs/merge-{ranks}.log",
            )
            for ranks in (2, 4)
        ),
        result("tests/dcp/test_kernel.py::test_gather", "crashed", cause="cuda-fault", message="killed by SIGSEGV"),
        result(
            "tests/test_hub.py::test_download",
            "flaky",
            target="ada",
            group="language",
            attempts=(attempt(**reset, traceback="Traceback", output="connecting"), attempt("passed")),
        ),
        result("tests/test_moe.py::test_fp8", "waived", target="ada", group="language", waiver="needs capability 9.0"),
    ]
    runs = (RunInfo("run-1", "node1", 1_700_000_000.0, "0123abcd", (1, 2), "docker"),)
    advice = {"cuda-fault": "Run it again with `CUDA_LAUNCH_BLOCKING=1` to find the kernel that faulted."}
    return verdict(results, advice=advice, commit="0123abcd", runs=runs)


def incomplete():
    build = "Step 4/9 : RUN pip install -r requirements.txt\nERROR: No matching distribution found for torch==9"
    cells = [cell("ada", group, "incomplete", "the image did not build", detail=build) for group in ("dcp", "language")]
    lost = [result(f"tests/test_a.py::test_b[{n}]", "missing", message="shard 2/2 is absent") for n in range(12)]
    return verdict([*passes(12), *lost], cells, problems=("the folders come from different commits: 0123abc, 4567def",))


def hostile(text=HOSTILE):
    """Every string that a user can reach holds the text."""
    tried = attempt(cause="network", message=text, traceback=text, output=text, log=text)
    where = {"target": text, "group": text, "entry": text, "message": text}
    results = [
        result(text, "failed", cause="network", attempts=(tried, attempt("crashed", message=text)), **where),
        result(f"a.py::{text}", "flaky", attempts=(tried, attempt("passed")), **where),
        result(f"b.py::{text}", "waived", waiver=text, **where),
        result(f"c.py::{text}", "missing", **where),
        result(f"d.py::{text}", "skipped", **where),
    ]
    gpu = GpuInfo(text, text, "9.0", 1, text, text)
    cells = [cell(text, "other", "incomplete", text, detail=text, gpus=(gpu,), runtime=text, image=text)]
    audit = (Finding(FindingKind.LEAK, text, text, text, text),)
    return verdict(results, cells, audit=audit, problems=(text,), commit=text, repeat=2)


def many_failures(count=1000, targets=8):
    """Half of them have one root, and the others each their own."""
    names = ["turing", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx", "big", "cpu"][:targets]
    results = [
        result(
            f"tests/test_big.py::test_big[{number}]",
            "failed",
            target=names[number % targets],
            group=("language", "multimodal", "dcp")[number % 3],
            cause="cuda-oom" if number % 2 else None,
            message=f"CUDA out of memory. Tried to allocate {number} MiB"
            if number % 2
            else f"KeyError: {word(number)}",
            traceback=TRACEBACK,
            log=f"logs/{number}.log",
        )
        for number in range(count)
    ]
    return verdict([*results, *passes(1200)], targets=tuple(names), advice={"cuda-oom": "Lower `workers`."})


def word(number):
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


def assert_inert(text):
    """No terminal and no CI system would obey any of it."""
    text.encode()
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]|##(vso)?\[", text)
    for line in text.splitlines():
        assert not line.lstrip().startswith("::")
        assert not line.startswith(("--- ", "+++ ", "~~~ "))
