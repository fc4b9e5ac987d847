import ctypes.util
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from support.fleet import PRESETS, Fleet, mig

READ = """
import ctypes, dataclasses, json, os
from gpumatrix.hardware.inventory import read_inventory
print(json.dumps(dataclasses.asdict(read_inventory(os.environ))))
assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) == 3, "CUDA was initialised"
"""


def inventory(fleet, **environ):
    return json.loads(fleet.python(READ, **environ))


def visible(fleet, value, **environ):
    found = inventory(fleet, CUDA_VISIBLE_DEVICES=value.format(*fleet.uuids), **environ)
    assert found["broken"] is None
    return [fleet.uuids.index(gpu["uuid"]) for gpu in found["gpus"]]


@pytest.fixture
def mixed(tmp_path):
    return Fleet(tmp_path, ["L4", "H100", "H100", "B200"])


def test_a_mixed_fleet_is_listed(mixed):
    found = inventory(mixed)
    assert [(gpu["uuid"], gpu["capability"], gpu["memory_mib"], gpu["minor"]) for gpu in found["gpus"]] == [
        (mixed.uuids[0], [8, 9], 23034, 0),
        (mixed.uuids[1], [9, 0], 81559, 1),
        (mixed.uuids[2], [9, 0], 81559, 2),
        (mixed.uuids[3], [10, 0], 183359, 3),
    ]
    assert found["gpus"][0]["name"] == "NVIDIA L4"
    assert (found["driver"], found["cuda"], found["broken"], found["notes"]) == ("580.95.05", "13.0", None, [])


@pytest.mark.skipif(
    bool(ctypes.util.find_library("nvidia-ml")) or os.path.exists("/dev/nvidiactl"), reason="this machine has a driver"
)
def test_no_driver_is_ordinary_and_needs_no_pynvml():
    code = """
import sys
from gpumatrix.hardware.inventory import Inventory, read_inventory
from gpumatrix.hardware.monitor import Monitor, Usage
assert read_inventory({}) == Inventory()
Monitor().close()
assert "pynvml" not in sys.modules
assert Monitor().sample("GPU-0") == Usage()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("status", "words"),
    [(18, ["version mismatch", "reboot"]), (9, ["Not Loaded", "modprobe"]), (4, ["/dev/nvidia"]), (999, ["dmesg"])],
)
def test_a_broken_driver_is_named_with_its_fix(mixed, status, words):
    mixed.force(nvmlInitWithFlags=status)
    found = inventory(mixed)
    assert found["gpus"] == []
    assert all(word in found["broken"] for word in words)


def test_cards_that_are_closed_to_this_user_are_not_taken_for_lost(mixed):
    mixed.force(nvmlDeviceGetHandleByIndex_v2=4)
    broken = inventory(mixed)["broken"]
    assert "ask for a GPU" in broken and "reboot" not in broken


def test_compute_modes(tmp_path):
    fleet = Fleet(tmp_path, [replace(PRESETS["L4"], compute_mode=mode) for mode in (0, 2, 3)])
    found = inventory(fleet)
    assert {gpu["uuid"]: gpu["one_process"] for gpu in found["gpus"]} == {fleet.uuids[0]: False, fleet.uuids[2]: True}
    assert found["notes"] == ["GPU 1 (NVIDIA L4) is in the compute mode PROHIBITED"]
    fleet.force(nvmlDeviceGetComputeMode=3)
    assert len(inventory(fleet)["gpus"]) == 3


def test_a_damaged_library_is_a_broken_driver(mixed):
    (mixed.folder / "libnvidia-ml.so.1").write_bytes(b"")
    assert "Reinstall" in inventory(mixed)["broken"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [("0", [3]), ("3", [0]), ("1, 3", [0, 1]), ("0,9,1", [3]), ("0,-1,1", [3]), ("0,0", []), ("0,{0}", [0, 3])],
)
def test_indices_count_in_cudas_order(mixed, value, expected):
    assert visible(mixed, value) == expected


def test_bus_order_is_honoured(mixed):
    assert visible(mixed, "0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [0]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", []),
        ("-1", []),
        ("4", []),
        ("NoDevFiles", []),
        ("3,1,2,0", [0, 1, 2, 3]),
        ("{2},{0}", [0, 2]),
        ("{1:.12}", [1]),
        ("{1},GPU-00000000-00,{2}", [1]),
    ],
)
def test_cuda_is_not_asked_where_order_does_not_matter(mixed, value, expected):
    mixed.force(cuInit=999)
    assert visible(mixed, value) == expected


def test_an_ambiguous_prefix_names_nothing(tmp_path):
    fleet = Fleet(tmp_path, ["L4"] * 17)
    prefixes = [uuid[:5] for uuid in fleet.uuids]
    assert visible(fleet, max(prefixes, key=prefixes.count)) == []


def test_an_index_is_never_guessed(mixed):
    mixed.force(cuInit=803)
    found = inventory(mixed, CUDA_VISIBLE_DEVICES="1")
    assert found["gpus"] == []
    assert "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" in found["broken"]
    assert "UUID" in found["broken"]


def test_hidden_cards_are_noted(mixed):
    notes = inventory(mixed, CUDA_VISIBLE_DEVICES=mixed.uuids[0])["notes"]
    assert notes == ["CUDA_VISIBLE_DEVICES hides 2 x NVIDIA H100 80GB HBM3, NVIDIA B200"]


def test_slices_stand_in_for_their_card(tmp_path):
    fleet = Fleet(tmp_path, ["L4", "MIG", mig("H200")])
    found = inventory(fleet)
    assert [(gpu["uuid"], gpu["capability"], gpu["memory_mib"], gpu["parent"]) for gpu in found["gpus"][1:]] == [
        (fleet.uuids[1], [9, 0], 9984, fleet.card_uuids[1]),
        (fleet.uuids[2], [9, 0], 40448, fleet.card_uuids[1]),
    ]
    assert found["notes"] == ["GPU 2 (NVIDIA H200) is in MIG mode and has no slice"]
    assert visible(fleet, "{2}") == [2]
    assert visible(fleet, fleet.card_uuids[1]) == [1, 2]
    assert visible(fleet, "1", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [1, 2]


def test_unified_memory_is_the_systems_ram(tmp_path):
    (gpu,) = inventory(Fleet(tmp_path, ["GB10"]))["gpus"]
    with open("/proc/meminfo") as meminfo:
        assert gpu["memory_mib"] == int(meminfo.readline().split()[1]) // 1024


def test_a_lost_card_costs_only_itself(mixed):
    mixed.lose(1)
    found = inventory(mixed)
    assert [gpu["uuid"] for gpu in found["gpus"]] == [mixed.uuids[index] for index in (0, 2, 3)]
    assert (found["broken"], found["notes"]) == (None, ["GPU 1 does not answer (GPU is lost)"])
    assert visible(mixed, "{1},{2}") == [2]


def test_losing_every_card_is_a_broken_driver(tmp_path):
    fleet = Fleet(tmp_path, ["H100"])
    fleet.lose(0)
    assert "GPU is lost" in inventory(fleet)["broken"]
