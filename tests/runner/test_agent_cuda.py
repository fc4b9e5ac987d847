import shutil
import subprocess

import pytest

from gpumatrix.agent import cuda
from support.fleet import Fleet

PROVE = """
from gpumatrix.agent.cuda import DriverError, prove
try:
    print(*prove())
except DriverError as error:
    print(error)
"""
WORKER = """
import ctypes, os, sys, threading, types, stub_gpu
from gpumatrix.agent.cuda import Driver
driver, raw = Driver(), ctypes.CDLL("libcuda.so.1")
def state():
    print(driver.fault(), driver.has_context(), driver.initialised())
def current():
    context = ctypes.c_void_p()
    raw.cuCtxGetCurrent(ctypes.byref(context))
    return context.value
"""
FAULT = "CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered"


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path, ["H100", "H100"])


def worker(fleet, code):
    return fleet.python(WORKER + code).splitlines()


def test_proof_names_the_visible_gpus(fleet):
    first, second = (uuid.removeprefix("GPU-") for uuid in fleet.uuids)
    assert fleet.python(PROVE) == f"{first} {second}"
    assert fleet.python(PROVE, CUDA_VISIBLE_DEVICES=fleet.uuids[1], CUDA_DISABLE_PTX_JIT="1") == second
    fleet.cuda_shows([0])
    assert fleet.python(PROVE, CUDA_VISIBLE_DEVICES=fleet.uuids[1]) == first


def test_proof_names_a_slice_and_not_its_card(tmp_path):
    fleet = Fleet(tmp_path, ["MIG"])
    assert "MIG-" + fleet.python(PROVE, CUDA_VISIBLE_DEVICES=fleet.uuids[1]) == fleet.uuids[1]


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda fleet: fleet.cuda_shows([]), "cuInit failed with CUDA_ERROR_NO_DEVICE"),
        (lambda fleet: fleet.break_driver(), "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        (lambda fleet: fleet.occupy(1, 81500), "CUDA_ERROR_OUT_OF_MEMORY"),
        (lambda fleet: fleet.force(cuModuleLoadData=221), "CUDA_ERROR_JIT_COMPILER_NOT_FOUND"),
        (lambda fleet: fleet.force(cuLaunchKernel=0), "+ 1 as 0"),
        (lambda fleet: fleet.force(cuInit=12345), "CUDA error 12345"),
        (lambda fleet: (fleet.folder / "libcuda.so.1").write_bytes(b""), "cannot be loaded"),
    ],
)
def test_a_failed_proof_says_why(fleet, harm, words):
    harm(fleet)
    (line,) = fleet.python(PROVE).splitlines()
    assert words in line


@pytest.mark.skipif(not shutil.which("ptxas"), reason="the CUDA toolkit's ptxas is not installed")
@pytest.mark.parametrize("architecture", ["sm_75", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_the_kernel_assembles(tmp_path, architecture):
    if architecture not in subprocess.check_output(["ptxas", "--help"], text=True):
        pytest.skip(f"this ptxas does not know {architecture}")
    (tmp_path / "kernel.ptx").write_text(cuda.KERNEL)
    subprocess.run(["ptxas", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
    assert b"successor" in (tmp_path / "kernel.cubin").read_bytes()


def test_a_worker_tolerates_an_absent_driver(monkeypatch):
    monkeypatch.setattr(cuda, "LIBRARY", "libabsent.so.1")
    driver = cuda.Driver()
    assert (driver.fault(), driver.has_context(), driver.initialised()) == (None, False, False)


def test_asking_changes_nothing(fleet):
    code = (
        "state(); state(); stub_gpu.init(); state(); stub_gpu.allocate(1); state(); stub_gpu.spoil(); state(); state()"
    )
    assert worker(fleet, code) == [
        *["None False False"] * 2,
        "None False True",
        "None True True",
        *[f"{FAULT} True True"] * 2,
    ]


def test_running_out_of_memory_is_no_fault(fleet):
    code = "try: stub_gpu.allocate(90000)\nexcept RuntimeError as error: print(str(error)[:18]); state()"
    assert worker(fleet, code) == ["CUDA out of memory", "None True True"]


def test_a_fault_on_another_device_is_found_and_the_current_context_stays(fleet):
    code = "stub_gpu.spoil(1); stub_gpu.allocate(1, 0); before = current(); state(); print(current() == before)"
    assert worker(fleet, code) == [f"{FAULT} True True", "True"]


def test_a_fault_from_another_thread_is_found(fleet):
    code = "thread = threading.Thread(target=stub_gpu.spoil); thread.start(); thread.join(); state(); print(current())"
    assert worker(fleet, code) == [f"{FAULT} True True", "None"]


def test_a_context_that_the_test_released_is_gone_and_no_fault(fleet):
    code = "stub_gpu.allocate(1); state(); print(raw.cuDevicePrimaryCtxRelease_v2(0), driver.fault())"
    code += "; raw.cuCtxSetCurrent(None); state()"
    assert worker(fleet, code) == ["None True True", "0 None", "None False True"]


def test_a_capture_is_neither_broken_nor_reported(fleet):
    code = """
with stub_gpu.capture():
    state()
sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
with stub_gpu.capture(blocking=False):
    state()
"""
    assert worker(fleet, code) == ["None True True"] * 2


def test_a_fork_can_use_cuda_only_while_it_is_not_initialised(fleet):
    code = """
def fork_works():
    if os.fork() == 0:
        os._exit(raw.cuInit(0))
    return os.wait()[1] == 0
print(driver.initialised(), fork_works()); stub_gpu.init(); print(driver.initialised(), fork_works())
"""
    assert worker(fleet, code) == ["False True", "True False"]
