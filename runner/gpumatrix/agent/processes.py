"""Finds, measures and ends processes and their trees on Linux."""

from __future__ import annotations

import contextlib
import ctypes
import signal

from .unpatched import os, time

AGENT_FOLDER = os.path.dirname(__file__)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
PARENT, SESSION, _THREAD_COUNT, START_TIME = 1, 3, 17, 19  # places in `status_of`
_libc = ctypes.CDLL(None)

# A process of the agent's answers it with its stacks and a KeyboardInterrupt. Nobody else wants this signal.
INTERRUPT = getattr(signal, "SIGRTMAX", signal.SIGUSR2 + 3) - 3
TIME_TO_UNWIND = 5.0
TIME_AFTER_CTRL_C = 2.0  # for a process that is not the agent's

# Libraries start these for themselves, and they end with their parent.
_HELPERS = (
    "multiprocessing.resource_tracker",
    "multiprocessing.forkserver",
    "loky.backend",
    "compile_worker",
    "torch_shm_manager",
)


def _prctl(option: int, value: int) -> None:
    if hasattr(_libc, "prctl"):
        _libc.prctl(option, ctypes.c_ulong(value), ctypes.c_ulong(0), ctypes.c_ulong(0), ctypes.c_ulong(0))


def adopt_orphans() -> None:
    """A process group cannot hold a daemon that calls setsid. A subreaper can."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_when_parent_dies(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def agent_command(python: str, entry_point: str, *arguments: str) -> list[str]:
    """An entry point is `module:function`, within the agent."""
    return [python, "-u", os.path.join(AGENT_FOLDER, "boot.py"), entry_point, *arguments]


def read_proc(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(descriptor, 1 << 16), b"")).decode("utf-8", "replace")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def status_of(pid: int) -> list[str]:
    """State, parent, group, session, and so on; empty if the process is gone."""
    return read_proc(f"/proc/{pid}/stat").rpartition(")")[2].split()


def is_alive(pid: int) -> bool:
    return shows_life(status_of(pid))


def shows_life(status: list[str]) -> bool:
    """A process shows as a zombie once its first thread ends, but holds its GPU memory until the last one does."""
    return bool(status) and (status[0] not in "ZX" or int(status[_THREAD_COUNT]) > 1)


def session_of(pid: int) -> int | None:
    status = status_of(pid)
    return int(status[SESSION]) if status else None


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def threads_of(pid: int) -> list[str]:
    return listing(f"/proc/{pid}/task")


def everyone() -> dict[int, list[str]]:
    """Each process's status."""
    return {int(name): status for name in listing("/proc") if name.isdigit() and (status := status_of(int(name)))}


def children(pid: int) -> list[int]:
    if os.access(f"/proc/{pid}/task/{pid}/children", os.R_OK):
        lists = (read_proc(f"/proc/{pid}/task/{thread}/children") for thread in threads_of(pid))
        return [int(child) for found in lists for child in found.split()]
    return [other for other, status in everyone().items() if int(status[PARENT]) == pid]


def descendants(pid: int) -> list[int]:
    found = children(pid)
    for child in found:
        found.extend(children(child))
    return found


def ram_mib(pid: int) -> int:
    """What is resident, less the libraries and other files that processes share."""
    pages = read_proc(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") >> 20 if pages else 0


def command_of(pid: int) -> str:
    return " ".join(read_proc(f"/proc/{pid}/cmdline").replace("\0", " ").split())


def is_helper(pid: int) -> bool:
    command = command_of(pid)
    return any(name in command for name in _HELPERS)


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def wait_until_gone(pids: list[int], seconds: float) -> list[int]:
    """Those that are still there."""
    deadline = time.monotonic() + seconds
    while (pids := [pid for pid in pids if is_alive(pid)]) and time.monotonic() < deadline:
        time.sleep(0.005)
    return pids


def reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def end(pids: list[int]) -> None:
    """Ctrl-C comes first: it lets Python run its `finally` blocks, and a compiler remove its locks."""
    for number, patience in ((signal.SIGINT, TIME_AFTER_CTRL_C), (signal.SIGTERM, 1), (signal.SIGKILL, 10)):
        heeding = [pid for pid in pids if not _ignores(pid, number)]
        for pid in heeding:
            send(pid, number)
        wait_until_gone(heeding, patience)
        pids = list(filter(is_alive, pids))


def _ignores(pid: int, number: int) -> bool:
    """As a shell's background jobs do SIGINT."""
    mask = read_proc(f"/proc/{pid}/status").partition("SigIgn:")[2].split()
    return bool(mask and int(mask[0], 16) >> (number - 1) & 1)


def end_descendants() -> None:
    """For a subreaper. It goes round again, since a process may fork while its siblings are killed."""
    end([pid for pid in descendants(os.getpid()) if not is_helper(pid)])
    reap()
    deadline = time.monotonic() + 10  # one that is stuck in the driver cannot be killed
    while (found := descendants(os.getpid())) and time.monotonic() < deadline:
        for pid in found:
            send(pid, signal.SIGKILL)
        time.sleep(0.002)
        reap()


def describe_exit(code: int | None) -> str:
    if code is None:
        return "vanished"
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    except ValueError:
        return f"was killed by signal {-code}"


def available_ram_mib() -> int | None:
    lines = read_proc("/proc/meminfo").splitlines()
    return next((int(line.split()[1]) >> 10 for line in lines if line.startswith("MemAvailable:")), None)


def cgroup_files(controller: str, in_v2: str, in_v1: str) -> list[str]:
    """Where one of this process's cgroup files may be. A container may have its own cgroup mounted as the root."""
    paths = []
    for line in read_proc("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths += [f"/sys/fs/cgroup{place}/{in_v2}" for place in (path, "")]
        elif controller in controllers.split(","):
            paths += [f"/sys/fs/cgroup/{controller}{place}/{in_v1}" for place in (path, "")]
    return paths


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed in this cgroup for want of memory."""
    for path in cgroup_files("memory", "memory.events", "memory.oom_control"):
        for line in read_proc(path).splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
