import json
import os
import shutil
import subprocess

import pytest

from support.fleet import CONTEXT_MIB, STRANGER_PID, Fleet

PRELUDE = """
import dataclasses, json, os, subprocess, sys, stub_gpu
from concurrent.futures import ThreadPoolExecutor
from gpumatrix.hardware.monitor import Monitor
monitor, thread = Monitor(), ThreadPoolExecutor(1)
def sample(index):
    print(json.dumps(dataclasses.asdict(thread.submit(monitor.sample, UUIDS[index]).result())))
def start_user(*prefix):
    code = "import stub_gpu, sys; stub_gpu.allocate(1000); print(); sys.stdin.read()"
    user = subprocess.Popen([*prefix, sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    user.stdout.readline()
    print([user.pid, os.getpid()])
    return user
"""
UNKNOWN = {"lost": None, "free_mib": None, "processes": [], "busy": None}


def watch(fleet, code):
    return [json.loads(line) for line in fleet.python(f"UUIDS = {fleet.uuids}{PRELUDE}{code}").splitlines()]


@pytest.mark.parametrize(("card", "total"), [("H100", 81559), ("MIG", 9984)])
def test_a_process_is_listed_with_its_ancestors_while_it_lives(tmp_path, card, total):
    code = "user = start_user(); sample(0); user.kill(); user.wait(); sample(0)"
    (user, watcher), during, after = watch(Fleet(tmp_path, [card]), code)
    (process,) = during["processes"]
    assert (process["pid"], process["memory_mib"]) == (user, 1000 + CONTEXT_MIB)
    assert process["lineage"][:3] == [[pid, pid] for pid in (user, watcher, os.getpid())]
    assert during["free_mib"] == total - 1000 - CONTEXT_MIB
    assert after == {"lost": None, "free_mib": total, "processes": [], "busy": 0 if card == "H100" else None}


def test_lineage_gives_the_pid_inside_a_namespace(tmp_path):
    unshare = ["unshare", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a pid namespace here")
    (outer, _), usage = watch(Fleet(tmp_path, ["H100"]), f"user = start_user(*{unshare}); sample(0)")
    (process,) = usage["processes"]
    assert process["lineage"][:2] == [[process["pid"], 1], [outer, outer]]


def test_a_process_that_cannot_be_seen_has_no_lineage(tmp_path):
    fleet = Fleet(tmp_path, ["L4"])
    fleet.occupy(0, 23000)
    stranger = {"pid": STRANGER_PID, "memory_mib": 23000, "lineage": []}
    assert watch(fleet, "sample(0)") == [{"lost": None, "free_mib": 34, "processes": [stranger], "busy": 0}]


def test_only_the_lost_card_is_reported_lost(tmp_path):
    fleet = Fleet(tmp_path, ["H100", "H100"])
    usages = watch(fleet, "sample(0); stub_gpu.lose(); sample(0); sample(1); monitor = Monitor(); sample(0); sample(1)")
    lost = [usage["lost"] for usage in usages]
    assert lost == [None, "NVML: GPU is lost", None, "the driver no longer lists this GPU", None]


def test_unified_memory_reports_available_ram(tmp_path):
    (usage,) = watch(Fleet(tmp_path, ["GB10"]), "sample(0)")
    assert 0 < usage["free_mib"] < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**20


def test_it_never_raises(tmp_path):
    fleet = Fleet(tmp_path, ["L4"])
    assert watch(fleet, "sample(0); monitor.close(); monitor.close(); sample(0)")[1] == UNKNOWN
    fleet.force(nvmlDeviceGetComputeRunningProcesses_v3=7)
    assert watch(fleet, "sample(0)") == [{**UNKNOWN, "free_mib": 23034, "busy": 0}]
    fleet.break_driver()
    assert watch(fleet, "sample(0)") == [UNKNOWN]
