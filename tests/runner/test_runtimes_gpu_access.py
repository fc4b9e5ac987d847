"""The requests for GPUs, against the shape that the SDK's own types give the Engine API."""

import pytest
from docker.types import DeviceRequest, HostConfig, Ulimit
from docker.types import Mount as ApiMount

from gpumatrix.hardware.gpus import Gpu
from gpumatrix.images.architectures import architecture_flags
from gpumatrix.images.engine import Engine
from gpumatrix.images.image import Image
from gpumatrix.runtimes.caller import Caller
from gpumatrix.runtimes.docker import DockerSetup, container_request, docker_setup
from gpumatrix.runtimes.gpu_access import GpuAccess, container_env, device_nodes, ways_to_pass
from gpumatrix.runtimes.interface import Launch
from support.containers import BLACKWELL, matrix_in, write

GPUS = (Gpu("GPU-a", "H100", (9, 0), 1, minor=2), Gpu("GPU-b", "H100", (9, 0), 1, minor=10))
ELF_64, ELF_32 = b"\x7fELF\x02", b"\x7fELF\x01"


@pytest.fixture(autouse=True)
def driver(monkeypatch, tmp_path):
    write(tmp_path / "lib32/libcuda.so.1", ELF_32)
    write(tmp_path / "stubs/libcuda.so", ELF_64)
    for name in ("libcuda.so.580.1", "libnvidia-ml.so.1", "libcudart.so.13", "libnvidia-container.so.1"):
        write(tmp_path / "lib" / name, ELF_64)
    (tmp_path / "lib/libcuda.so.1").symlink_to("libcuda.so.580.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(str(tmp_path / name) for name in ("gone", "lib32", "stubs", "lib")))
    monkeypatch.setattr("gpumatrix.runtimes.gpu_access.DEVICES", tmp_path / "dev")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def request(gpus, info, access=None):
    setup = DockerSetup("1:1", (), {}, image_env={"LD_LIBRARY_PATH": "/usr/local/cuda/lib64"})
    launch = Launch(Image("x", None, "present"), gpus, "cell")
    body = container_request(launch, setup, access or next(ways_to_pass(gpus, info, ())), ["true"])
    return body["HostConfig"], dict(line.split("=", 1) for line in body["Env"])


def without_blanks(request):
    return {key: value for key, value in request.items() if value}


def test_toolkit():
    host, env = request(GPUS, {"Runtimes": {"runc": {}, "nvidia": {}}})
    expected = DeviceRequest(driver="nvidia", device_ids=["GPU-a", "GPU-b"], capabilities=[["gpu"]])
    assert host["DeviceRequests"] == [without_blanks(expected)]
    assert (host["Devices"], host["Mounts"], env) == ([], [], {"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"})


@pytest.mark.parametrize(
    "spec", ["devices:\n- name: GPU-a\n- name: 'GPU-b'\n", '[{"name":"GPU-a"},{"name": "GPU-b"}]', None]
)
def test_cdi(tmp_path, spec):
    info = {"DiscoveredDevices": [{"Source": "cdi", "ID": f"nvidia.com/gpu={gpu.uuid}"} for gpu in GPUS]}
    if spec:
        info = {"CDISpecDirs": [str(tmp_path / "absent"), str(write(tmp_path / "cdi/nvidia.yaml", spec).parent)]}
    host, env = request(GPUS, info)
    expected = DeviceRequest(driver="cdi", device_ids=["nvidia.com/gpu=GPU-a", "nvidia.com/gpu=GPU-b"])
    assert (host["DeviceRequests"], env) == ([without_blanks(expected)], {"NVIDIA_VISIBLE_DEVICES": "void"})
    assert request((Gpu("GPU-c", "L4", (8, 9), 1),), info)[0]["DeviceRequests"] == []


def test_a_cpu_container_gets_no_gpu_even_from_the_toolkit():
    host, env = request((), {"Runtimes": {"nvidia": {}}})
    assert (host["DeviceRequests"], host["Devices"], host["Mounts"]) == ([], [], [])
    assert env == {"NVIDIA_VISIBLE_DEVICES": "void", "CUDA_VISIBLE_DEVICES": ""}


def test_without_either_the_drivers_libraries_are_mounted(tmp_path):
    host, env = request(GPUS, {})
    for name in ("libcuda.so.1", "libcuda.so"):
        source = str(tmp_path / "lib/libcuda.so.580.1")
        assert ApiMount(f"/gpumatrix/driver/lib/{name}", source, "bind", read_only=True) in host["Mounts"]
    assert not [mount for mount in host["Mounts"] if "cudart" in mount["Target"] or "container" in mount["Target"]]
    assert env["LD_LIBRARY_PATH"] == "/gpumatrix/driver/lib:/usr/local/cuda/lib64"
    assert (env["CUDA_VISIBLE_DEVICES"], env["NVIDIA_VISIBLE_DEVICES"]) == ("GPU-a,GPU-b", "void")


def test_only_the_leased_nodes_that_exist_are_passed(tmp_path):
    for name in ("nvidia1", "nvidia2", "nvidia10", "nvidiactl", "nvidia-uvm", "nvidia-caps/nvidia-cap1"):
        write(tmp_path / "dev" / name, "")
    nodes = device_nodes(GPUS)
    assert [node.rpartition("/")[2] for node in nodes] == ["nvidiactl", "nvidia-uvm", "nvidia2", "nvidia10"]
    expected = HostConfig("1.41", devices=[f"{node}:{node}:rw" for node in nodes])["Devices"]
    assert request(GPUS, {}, GpuAccess({}, devices=nodes))[0]["Devices"] == expected
    piece = Gpu("MIG-a", "H100", (9, 0), 1, minor=1, parent="GPU-c")
    assert device_nodes([piece])[-1].endswith("nvidia-cap1")

    # The toolkit's hook alone does not outlast `systemctl daemon-reload`. A slice's nodes would show other slices.
    under_systemd = {"Runtimes": {"nvidia": {}}, "CgroupDriver": "systemd"}
    assert request(GPUS, under_systemd)[0]["Devices"] == expected
    assert request((piece,), under_systemd)[0]["Devices"] == []


def test_the_node_that_cuda_makes_at_its_first_use_is_made_beforehand(tmp_path):
    write(tmp_path / "dev/nvidiactl", "")
    assert device_nodes(GPUS) == (f"{tmp_path}/dev/nvidiactl",)
    script = f'#!/bin/sh\n[ "$*" = "-u -c=0" ] && : > {tmp_path}/dev/nvidia-uvm'
    write(tmp_path / "nvidia-modprobe", script).chmod(0o755)
    assert device_nodes(GPUS)[-1].endswith("nvidia-uvm")


@pytest.mark.parametrize(("option", "expected"), [("name=selinux", ["label=disable"]), ("name=apparmor", None)])
def test_selinux_does_not_keep_a_container_from_the_checkout(tmp_path, option, expected):
    engine = Engine("", {"SecurityOptions": [option]}, {})
    setup = docker_setup(matrix_in(tmp_path), engine, Caller(1000, 1000, "me"), None, {}, tmp_path)
    body = container_request(Launch(Image("x", None, "present"), (), "cell"), setup, GpuAccess({}), ["true"])
    assert body["HostConfig"].get("SecurityOpt") == expected


def test_on_a_rootless_engine_the_caller_is_root(tmp_path):
    engine = Engine("", {"SecurityOptions": ["name=seccomp,profile=builtin", "name=rootless"]}, {})
    setup = docker_setup(matrix_in(tmp_path), engine, Caller(1000, 1000, "me", (27,)), None, {}, tmp_path)
    assert (setup.user, setup.groups, setup.hand_back) == ("0:0", (), None)


@pytest.mark.parametrize("device", ["dxg", "nvmap"], ids=["WSL", "Jetson"])
def test_where_one_device_is_all_the_gpus_cuda_hides_the_others(tmp_path, device):
    write(tmp_path / "dev" / device, "")
    info = {"Runtimes": {"nvidia": {}}, "DiscoveredDevices": [{"ID": "nvidia.com/gpu=all"}]}
    ways = [request(GPUS[1:], info, way) for way in ways_to_pass(GPUS[1:], info, ())]
    assert [env["CUDA_VISIBLE_DEVICES"] for _, env in ways] == ["GPU-b"] * 4
    (hook, _), (runtime, env), (cdi, _), (nodes, _) = ways
    assert [host["DeviceRequests"][0]["DeviceIDs"] for host in (hook, cdi)] == [["all"], ["nvidia.com/gpu=all"]]
    assert (runtime["Runtime"], runtime["DeviceRequests"], env["NVIDIA_VISIBLE_DEVICES"]) == ("nvidia", [], "all")
    if device == "dxg":
        assert nodes["Devices"][0]["PathOnHost"].endswith("/dxg")
        assert ApiMount("/usr/lib/wsl", "/usr/lib/wsl", "bind", read_only=True) in nodes["Mounts"]


@pytest.mark.parametrize(("version", "drivers"), [("5.3.2", []), ("5.4.0", ["cdi"]), ("6.0.0-dev", ["cdi"])])
def test_podman_gets_cdi_once_it_heeds_the_request(tmp_path, monkeypatch, version, drivers):
    spec = write(tmp_path / "cdi/nvidia.yaml", "devices:\n- name: GPU-a\n- name: GPU-b")
    monkeypatch.setattr("gpumatrix.runtimes.gpu_access.PODMAN_CDI_FOLDERS", [spec.parent])
    host, _ = request(GPUS, {"BuildahVersion": "1", "ServerVersion": version})
    assert [asked["Driver"] for asked in host["DeviceRequests"]] == drivers


def test_several_gpus_get_what_nccl_asks_for():
    launch = Launch(Image("x", None, "present"), GPUS, "cell")
    host = container_request(launch, DockerSetup("1:1", (), {}), GpuAccess({}), ["true"], lock_memory=True)[
        "HostConfig"
    ]
    expected = HostConfig("1.41", cap_add=["SYS_NICE"], ulimits=[Ulimit(name="memlock", soft=-1, hard=-1)])
    assert (host["CapAdd"], host["Ulimits"]) == (expected["CapAdd"], expected["Ulimits"])


def test_a_prebuilt_images_flags_suit_its_own_cuda():
    image = Image("x", None, "present", env=architecture_flags(BLACKWELL, None))
    env = container_env(image, {"CUDA_VERSION": "12.8.1.012"}, {}, GpuAccess({}))
    assert env == {"TORCH_CUDA_ARCH_LIST": "10.0", "CUDAARCHS": "100"}
