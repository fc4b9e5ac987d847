"""Wording that no pattern knows is judged by its parts, and only where it ended the test."""

from dataclasses import replace

import pytest

from gpumatrix.causes import patterns, search
from gpumatrix.matrix.model import CausePattern
from test_causes import DNS, EXITED, NCCL, OOM, TRANSIENT, cause, traceback
from test_causes_messages import MESSAGES, explanations

FULL_GPU = "RuntimeError: the arena could not reserve 3 GiB of VRAM"
FLAKY_HOST = "hub.FetchError: GET https://data.example.org/a.bin answered 503"
REWORDED = [
    (FULL_GPU, "cuda-oom"),
    ("RuntimeError: the model does not fit in GPU memory", "cuda-oom"),
    ("RuntimeError: cuMemAlloc_v2 returned 2", "cuda-oom"),
    ("RuntimeError: cudaStreamSynchronize failed with status=719", "cuda-fault"),
    ("RuntimeError: Check failed: err == cudaSuccess (700 vs. 0)", "cuda-fault"),
    ("RuntimeError: sync: CUresult(716)", "cuda-fault"),
    ("RuntimeError: Cuda(IllegalAddress)", "cuda-fault"),
    ("RuntimeError: error 209 from cuModuleLoadData", "wrong-arch"),
    ("RuntimeError: Blackwell is unsupported in this release", "wrong-arch"),
    ("ValueError: FP8 GEMM: SM89 or newer is required", "wrong-arch"),
    ("RuntimeError: cudaGetDeviceCount returned 35", "driver"),
    ("RuntimeError: nvmlInit_v2 failed with code 18", "driver"),
    ("OSError: the installed NVIDIA driver is outdated", "driver"),
    ("RuntimeError: nvmlDeviceGetHandleByIndex returned 15", "gpu-lost"),
    ("RuntimeError: write failed, errno: 28", "disk-full"),
    ("RuntimeError: mmap failed (os error 12)", "host-oom"),
    ("RuntimeError: pinned memory pool exhausted", "host-oom"),
    ("RuntimeError: could not grow the shm arena", "shm"),
    ("RuntimeError: listen failed, errno=98", "port-in-use"),
    ("RuntimeError: port 29500 is held by another process", "port-in-use"),
    ("RuntimeError: gloo barrier on rank 3 timed out", "nccl"),
    ("store.StoreError: your credentials have expired", "auth"),
    ("hub.FetchError: GET https://data.example.org/a.bin answered 403", "auth"),
    (FLAKY_HOST, "network"),
    ("OSError: TLS handshake with hub.example.org broke off", "network"),
    ("OSError: s3://bucket/a.bin: the connection was dropped", "network"),
]


@pytest.fixture
def without_sentences(monkeypatch):
    bare = replace(patterns.built_in(), rules=())
    monkeypatch.setattr(search, "built_in", lambda: bare)


@pytest.mark.parametrize(("error", "expected"), REWORDED)
def test_parts_alone_name_the_cause(without_sentences, error, expected):
    assert cause([error]) == expected
    assert cause([EXITED], traceback(error)) == expected
    assert cause([], f"loading\nfatal: {error.partition(': ')[2]}\n") == expected


@pytest.mark.parametrize("error", [error for error, _ in REWORDED])
def test_the_same_words_elsewhere_give_no_cause(without_sentences, error):
    message = error.partition(": ")[2]
    assert cause([f"AssertionError: error: {message}"]) is None
    assert cause([f"KeyError: {message!r}"]) is None
    assert cause(["ValueError: bad shape"], traceback(error)) is None
    assert cause([], f"WARNING {message}\nstep 1\nstep 2") is None
    assert cause([], f"WARNING {message}") not in TRANSIENT
    assert cause([], traceback("ValueError: bad shape", f"fail({message!r})")) is None
    assert cause([], traceback(error) + traceback("ValueError: bad shape")) is None
    assert cause([], f"error: {message}\n" + "step done\n" * 10) is None
    assert cause([], traceback(error) + "step done\n" * 10) not in TRANSIENT


@pytest.mark.parametrize(
    ("errors", "output", "expected"),
    [
        ([FULL_GPU], traceback(DNS), "cuda-oom"),
        ([NCCL], traceback(FULL_GPU, prefix="[rank1]: "), "cuda-oom"),
        ([FULL_GPU, DNS], "", "network"),
        ([FLAKY_HOST], traceback(OOM), "cuda-oom"),
        ([FLAKY_HOST], traceback("KeyError: 'x'"), None),
        (["KeyError: 'x'", FLAKY_HOST], "", None),
        (["AssertionError: assert 1 == 2", FLAKY_HOST], "", None),
        ([], traceback("KeyError: 'x'") + traceback(FLAKY_HOST), None),
        ([], f"{traceback(FLAKY_HOST)}Retrying in 1s\n", None),
        ([], f"{traceback(FLAKY_HOST)}Fatal Python error: Segmentation fault\n", None),
    ],
)
def test_parts_yield_to_better_evidence(errors, output, expected):
    assert cause(errors, output) == expected


def test_a_matrix_pattern_beats_parts():
    assert cause([FULL_GPU], "licence busy", [CausePattern("licence", "licence busy")]) == "licence"


def test_parts_alone_explain_no_ordinary_message(without_sentences):
    ordinary = [message for message in MESSAGES.values() if message["cause"] == "none"]
    assert ordinary
    assert [message["text"] for message in ordinary if any(explanations(message))] == []
