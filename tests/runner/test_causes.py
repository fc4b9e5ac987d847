"""How a chain and its output are weighed, and what a matrix can add."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.causes import patterns
from gpumatrix.causes.capability import needed_capability
from gpumatrix.causes.classify import Causes, Explanation
from gpumatrix.matrix.model import CausePattern

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
NCCL = "torch.distributed.DistBackendError: NCCL error in: ring.cpp:12, remote process exited"
DNS = "socket.gaierror: [Errno -3] Temporary failure in name resolution"
RESET = "ConnectionResetError: [Errno 104] Connection reset by peer"
FULL = "OSError: [Errno 28] No space left on device"
SHM = "node:1:2 [0] NCCL WARN Error: failed to extend /dev/shm/nccl-a to 9 bytes, error: No space left on device (28)"
EXITED = "subprocess.CalledProcessError: Command '['train']' returned non-zero exit status 1."
TRANSIENT = {"network", "port-in-use", "nccl", "gpu-lost"}
LASTING = {"cuda-oom", "wrong-arch", "driver", "cuda-fault", "shm", "auth", "disk-full", "host-oom", "collection"}
LASTING |= {"sanitizer"}


def cause(errors, output="", extra=()):
    explanation = Causes(extra).explain(errors, output)
    return explanation and explanation.cause


def traceback(last, source="step()", prefix=""):
    lines = ["Traceback (most recent call last):", '  File "job.py", line 3, in main', f"    {source}", last]
    return "".join(f"{prefix}{line}\n" for line in lines)


DEATHS = [
    EXITED,
    "subprocess.TimeoutExpired: Command '['train']' timed out after 5 seconds",
    "RuntimeError: Engine core initialization failed. See root cause above.",
    "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.",
    "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGABRT",
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\ntrain.py FAILED",
    "concurrent.futures.process.BrokenProcessPool: A process in the process pool was terminated abruptly",
    "AssertionError: assert 1 == 0\n +  where 1 = CompletedProcess(args=['train'], returncode=1).returncode",
    "AssertionError: assert -6 == 0\n +  where -6 = <SpawnProcess name='p' stopped exitcode=-SIGABRT>.exitcode",
    "AssertionError: assert 1 == 0\n +  where 1 = wait()",
    "AssertionError: function <function test_a at 0x7f> failed when called with args () and kwargs {}",
    "AssertionError: rank 1 exited with code 1",
    "RuntimeError: Server exited unexpectedly.",
    "RuntimeError: Server failed to start in time.",
    "TimeoutError: the server never came up",
    "Failed: server did not become ready",
    "ConnectionRefusedError: [Errno 111] Connection refused",
    "requests.exceptions.ConnectionError: HTTPConnectionPool(host='localhost', port=8000): Max retries exceeded",
    "openai.InternalServerError: Error code: 500",
    "EOFError",
]


@pytest.mark.parametrize("death", DEATHS)
def test_a_report_of_a_death_takes_its_cause_from_the_output(death):
    assert Causes().explain([death], f"loading\n{traceback(OOM)}bye\n") == Explanation("cuda-oom", OOM)
    assert cause([death], traceback("ValueError: bad shape")) is None
    assert cause([death]) is None


@pytest.mark.parametrize(
    "error",
    [
        "AssertionError: assert 1 == 2",
        "AssertionError: assert 0 == 1\n +  where 0 = CompletedProcess(args=['train'], returncode=0).returncode",
        "AssertionError: assert 'worker died' == 'ok'",
        "AssertionError: assert 'a' == 'b'\n +  where 'a' = get('http://localhost:80/')",
        "Failed: wrong answer",
        "KeyError: 'worker died'",
        "ValueError: bad shape",
    ],
)
@pytest.mark.parametrize("printed", [OOM, NCCL, DNS])
def test_an_ordinary_failure_ignores_the_output(error, printed):
    assert cause([error], traceback(printed)) is None


@pytest.mark.parametrize(
    ("errors", "output", "expected"),
    [
        (["RuntimeError: loading failed", "ValueError: no", DNS], "", "network"),
        (["Failed: could not load", OOM], "", "cuda-oom"),
        (["ExceptionGroup: 2 failed", NCCL, OOM], "", "cuda-oom"),
        ([f"Failed: download failed: {DNS}"], "", "network"),
        ([f"AssertionError: {traceback(OOM)}assert 1 == 0"], "", "cuda-oom"),
        (
            ["AssertionError: bind: Address already in use\nassert 1 == 0\n +  where 1 = p.returncode"],
            "",
            "port-in-use",
        ),
        ([f"ProcessRaisedException: \n\n-- Process 0 terminated:\n{traceback(OOM)}"], "", "cuda-oom"),
        ([f"ProcessRaisedException: \n\n{traceback('KeyError: 1', f'check({OOM!r})')}"], "", None),
        ([f"subprocess.CalledProcessError: Command '['echo', {DNS!r}]' returned non-zero exit status 1."], "", None),
        (["AssertionError: Regex pattern did not match.\n Regex: 'x'", RESET], "", None),
        (["AssertionError: Regex pattern did not match.\n Regex: 'x'", OOM], "", "cuda-oom"),
        ([DNS], traceback(OOM), "network"),
        ([NCCL], "", "nccl"),
        (["RuntimeError: NCCL call returned: invalid usage"], "", "nccl"),
        (["cupy.NcclError: NCCL_INVALID_USAGE"], "", "nccl"),
        ([], "node:1:2 [0] NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", "nccl"),
        ([NCCL], traceback(OOM, prefix="[rank1]: "), "cuda-oom"),
        ([NCCL], traceback("KeyError: 'x'", prefix="[rank1]: "), None),
        ([NCCL], "WARNING: CUDA out of memory, halving the batch", "nccl"),
        ([f"{NCCL}\nLast error:\nCuda failure 2 'out of memory'"], "", "cuda-oom"),
        ([NCCL], SHM, "shm"),
        ([FULL], SHM, "shm"),
        ([FULL], traceback("ValueError: logged earlier"), "disk-full"),
        ([RESET], traceback(OOM), "cuda-oom"),
        (["OSError: We couldn't connect to 'https://a.example'", "HTTPError: 403 Client Error"], "", "auth"),
        (["OSError: Check your internet connection", "HTTPError: 404 Client Error: Not Found"], "", None),
        (["ConnectionError: HTTPConnectionPool(host='127.0.0.1', port=1): Read timed out.", RESET], "", None),
        (["urllib.error.HTTPError: HTTP Error 403: rate limit exceeded"], "", "network"),
        (["ImportError: libgomp.so.1: cannot allocate memory in static TLS block"], "", None),
        (["MemoryError"], "", "host-oom"),
        (["pkg.Odd: CUDA error: device-side assert triggered"], "", "cuda-fault"),
        ([], "", None),
        ([], f"\x1b[31m{OOM}\x1b[0m\r\n", "cuda-oom"),
        ([], f"Uvicorn running on http://127.0.0.1:8000\n{traceback(DNS)}", "network"),
        ([], f"{traceback(DNS)}Retrying in 1s\n", None),
        ([], f"{traceback(DNS)}Retrying in 1s\n{traceback(DNS)}", "network"),
        ([], f"{traceback(DNS)}Fatal Python error: Segmentation fault\n", None),
        ([], traceback(DNS) + traceback("AssertionError"), None),
        ([], traceback(OOM) + traceback("AttributeError: no engine to close"), "cuda-oom"),
        ([], f"{traceback(NCCL)}Exception ignored in: <function f>\n{traceback('TypeError: x')}", "nccl"),
        ([], f"Exception ignored in: <function f>\n{traceback(RESET)}", None),
        ([], "job.py:3: UserWarning: slow\n  warn('NCCL error: Connection reset by peer')\n", None),
        ([], "WARNING: Retrying (Retry(total=0)) after 'Name or service not known'\nERROR: No matching", "network"),
    ],
)
def test_the_root_is_found(errors, output, expected):
    assert cause(errors, output) == expected


@pytest.mark.parametrize(
    "prefix",
    [
        "[rank{}]: ",
        "(Worker_TP{0} pid=7{0}) ERROR 07-26 12:29:35 [core.py:700] ",
        "(Server pid=5) (Worker rank={0} pid=7{0}) ERROR 07-26 12:29:35 [core.py:700] ",
    ],
)
@pytest.mark.parametrize(("root", "expected"), [(OOM, "cuda-oom"), ("ValueError: bad", None), (NCCL, "nccl")])
def test_interleaved_ranks_are_told_apart(prefix, root, expected):
    ranks = [traceback(last, f"log({FULL!r})", prefix.format(rank)) for rank, last in enumerate([NCCL, root, NCCL])]
    output = "\n".join(line for lines in zip(*map(str.splitlines, ranks), strict=True) for line in lines)
    assert cause([EXITED], output) == expected


SHORT = "2026-01-02 03:04:05.6: W arena.cc:9] Allocator (GPU_0_bfc) ran out of memory trying to allocate 3GiB\n"


@pytest.mark.parametrize(
    ("errors", "output", "expected"),
    [
        ([], f"step 1\n{SHORT}", "cuda-oom"),
        ([EXITED], f"{SHORT}Aborted\n", "cuda-oom"),
        ([], f"{SHORT}step 2\nstep 3\n", None),
        ([], f"{SHORT}falling back to a smaller batch\n", None),
        ([], f"{traceback('ValueError: bad shape')}{SHORT}", None),
        (["ValueError: bad shape"], SHORT, None),
        ([NCCL], SHORT, "nccl"),
        ([], "WARNING Temporary failure in name resolution\n", None),
    ],
)
def test_a_warning_counts_only_as_last_words_and_is_never_retried(errors, output, expected):
    assert cause(errors, output) == expected


SUITE = f"""
    import subprocess, sys, warnings
    import pytest

    @pytest.mark.parametrize("text", [{NCCL!r}])
    def test_ordinary(text):
        print({DNS!r})
        warnings.warn({OOM!r})
        assert text == {FULL!r}

    def test_download():
        try:
            raise OSError({DNS!r})
        except OSError as error:
            raise RuntimeError("no model") from error

    def test_child():
        code = "raise RuntimeError('CUDA out of ' + 'memory')"
        assert subprocess.run([sys.executable, "-c", code]).returncode == 0

    def test_silent():
        code = "raise OSError(98, 'Address already ' + 'in use')"
        assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0

    def test_passes():
        print({FULL!r})
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-k ordinary -v", None),
        ("-k ordinary -vv -s --showlocals --color=yes", None),
        ("-k ordinary --tb=native", None),
        ("-k 'download or passes' -rA", "network"),
        ("-k download --tb=native", "network"),
        ("-k 'download or ordinary' --tb=short", None),
        ("-k child", "cuda-oom"),
        ("-k child -s", "cuda-oom"),
        ("-k silent", "port-in-use"),
        ("", "cuda-oom"),
    ],
)
def test_a_whole_pytest_log(tmp_path, monkeypatch, arguments, expected):
    (tmp_path / "test_nccl_timeout.py").write_text(textwrap.dedent(SUITE))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", arguments)
    run = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert run.returncode == 1
    assert cause([], run.stdout) == expected
    assert cause([EXITED], run.stdout) == expected


def test_a_matrix_adds_causes_and_overrides_built_in_ones():
    extra = [
        CausePattern("licence", r"Licence server \d+ busy", "Wait for\na seat.", transient=True),
        CausePattern("disk-full", "Tried to allocate"),
        CausePattern("nccl", "ring broke", transient=False),
        CausePattern("quiet", "hush"),
    ]
    causes = Causes(extra)
    busy = "RuntimeError: Licence server 3 busy"
    assert causes.explain([OOM.lower(), busy], "") == Explanation("licence", busy)
    assert cause(["AssertionError: assert False"], "WARNING Licence server 3 busy", extra) == "licence"
    assert cause([], "x" * 5000 + busy + "x" * 5000, extra) == "licence"
    assert cause([OOM], "", extra) == "disk-full"
    assert cause([], traceback("KeyError: 1", f"check({busy!r})"), extra) is None
    assert cause([f"AssertionError: assert 'a' == {busy!r}"], "", extra) is None
    assert (causes.advice("licence"), causes.is_transient("licence")) == (("Wait for a seat.", ""), True)
    assert (causes.advice("nccl"), causes.is_transient("nccl")) == (Causes().advice("nccl"), False)
    assert (causes.advice("quiet"), causes.is_transient("quiet")) == (("", ""), False)


def test_every_cause_has_one_line_of_advice_and_a_row_in_the_docs():
    causes = Causes()
    docs = (Path(__file__).parents[2] / "docs/reference/results.md").read_text(encoding="utf-8")
    assert set(patterns.built_in().causes) == TRANSIENT | LASTING
    for name in TRANSIENT | LASTING:
        assert len(causes.advice(name)[0].splitlines()) == 1
        assert causes.is_transient(name) == (name in TRANSIENT)
        assert re.search(rf"^\| `{name}` .*\| {'yes' if name in TRANSIENT else 'no'}[^|]*\|$", docs, re.MULTILINE)
    assert not any((*causes.advice("unknown"), causes.is_transient("unknown"), causes.is_transient(None)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tile_gemm requires capability 90, and this card's capability is 86", "9.0"),
        ("Current capability: 86. Minimum capability: 100.", "10.0"),
        ("('packed rows. Min capability: 75', 'This card: 61')", "7.5"),
        ("fused_norm is only supported with a capability of at least 8.0, not capability 6.1", "8.0"),
        ("voxels cannot use capability 2.0 (requires >=3.0)", "3.0"),
        ("async_copy only supports Ampere and later cards", "8.0"),
        ("Feature 'wgmma' requires .target sm_90a or higher", "9.0"),
        ("scale_rows cannot be lowered for arch < 89", "8.9"),
        ("sparse_pool requires a GPU with capability > (8, 0), and found (6, 1)", "8.0"),
        ("this kernel was built for sm_120, but the device is sm_89", "12.0"),
        ("The minimum cuda capability supported by this library is 7.5", "7.5"),
        ("sm_120 is not compatible.\nThe current PyTorch install supports CUDA capabilities sm_80 sm_90.", "8.0, 9.0"),
        ("no kernel image is available for execution on the device", None),
        ("ptxas does not know 'sm_131a'", None),
        ("this needs 8 GPUs, and requires CUDA 12.8", None),
        ("requires CUDA 12.8 and only supports Hopper", "9.0"),
    ],
)
def test_needed_capability(text, expected):
    assert needed_capability(text) == expected


def built_in_patterns():
    data = patterns.read_yaml("patterns.yaml", dict)
    lists = [rule.get(key, []) for rule in data.pop("rules") for key in ("match", "unless", "within")]
    parts = patterns.read_yaml("parts.yaml", dict)
    lists += [*parts["codes"].values(), *parts["parts"].values(), parts["mistakes"], parts["failure"]]
    lists += [sources for rule in parts["rules"] for sources in [*rule["all"], rule.get("unless", [])]]
    lists += data.values()
    return [source for sources in lists if isinstance(sources, list) for source in sources if isinstance(source, str)]


def test_built_in_patterns_are_lower_case_and_bounded():
    assert len(built_in_patterns()) > 100
    for source in built_in_patterns():
        bare = re.sub(r"\\.|\[[^\]]+\]", "", source)
        assert not re.search(r"[*+A-Z]|,\}", bare), source
        assert not re.search(source, "", re.MULTILINE), source


@pytest.mark.parametrize("unit", [" ", "a", "a.", "'", "_ ", "= ", "cuda ", "requires ", "where 1 = ", "Command '"])
def test_a_huge_line_is_read_to_its_end_and_quoted_briefly(unit):
    line = f"{unit * (128 * 1024 // len(unit))} CUDA error: misaligned address"
    causes = Causes([CausePattern("own", ".*never.*")])
    for explanation in causes.explain([], line), causes.explain([f"RuntimeError: {line}"], ""):
        assert explanation.cause == "cuda-fault"
        assert explanation.evidence.endswith("misaligned address")
        assert len(explanation.evidence) < 1100
    assert needed_capability(line) is None


FRAGMENTS = [
    OOM,
    NCCL,
    DNS,
    EXITED,
    traceback(""),
    "E   ",
    "___ t ___",
    "=== FAILURES ===",
    "[rank1]:",
    "assert ",
    "\n",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5), max_size=12).map("".join)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(TEXTS, max_size=2), TEXTS)
def test_any_text_gives_a_known_cause_and_one_line_or_nothing(errors, output):
    if explanation := Causes().explain(errors, output):
        assert explanation.cause in TRANSIENT | LASTING
        assert len(explanation.evidence.splitlines()) == 1
    assert cause(["AssertionError: assert 1 == 2"], output) is None
