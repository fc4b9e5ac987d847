"""torch.distributed ranks that outlive a test, since starting them costs far more than using them.

This file is also the program that each rank runs.
"""

import contextlib
import faulthandler
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

import torch
import torch.distributed as dist

START_SECONDS = 180
CALL_SECONDS = 60
GRACE_SECONDS = 1  # the first rank to fail may only be reporting that a peer has gone


class RankError(Exception):
    """A rank raised, died or hung."""


class Ranks:
    def __init__(self, backend, size, device_type, folder):
        self.backend, self.size, self.device_type, self.folder = backend, size, device_type, folder
        self.processes, self.connections, self.logs = [], [], []

    def __enter__(self):
        self._start()
        return self

    def __exit__(self, *_):
        self._stop()

    def run(self, function, *args, seconds=CALL_SECONDS):
        """Call `function(device, *args)` on every rank, and return the results in rank order."""
        if not self.processes or any(process.poll() is not None for process in self.processes):
            self._stop()
            self._start()
        return self._call([(function, args)] * self.size, seconds)

    def _start(self):
        # A new store file each time: one that killed ranks left behind would mislead their successors.
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            # Otherwise they look up the host name, which a container may be unable to resolve.
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        self.logs = [folder / f"rank{rank}.log" for rank in range(self.size)]
        for rank, log in enumerate(self.logs):
            ours, theirs = Pipe()
            # NCCL refuses two ranks on one GPU; gloo does not mind.
            device = f"cuda:{rank if self.backend == 'nccl' else 0}" if self.device_type == "cuda" else "cpu"
            # Not a fork, which cannot use CUDA once its parent has.
            command = [sys.executable, "-m", __name__, str(theirs.fileno()), device]
            with theirs, log.open("wb") as output:
                process = subprocess.Popen(
                    command,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            self.processes.append(process)
            self.connections.append(ours)
        store = (folder / "store").as_uri()
        self._call([(_join, (self.backend, store, rank, self.size)) for rank in range(self.size)], START_SECONDS)

    def _stop(self):
        for process in self.processes:
            process.kill()
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.wait()
            connection.close()
        self.processes, self.connections = [], []

    def _call(self, calls, seconds):
        try:
            for connection, call in zip(self.connections, calls, strict=True):
                with contextlib.suppress(OSError):  # a dead rank is reported below, with its log
                    connection.send_bytes(pickle.dumps((*call, seconds)))
            return self._collect(seconds)
        except BaseException:
            self._stop()  # the others may be stuck in a collective, so the next call gets new ranks
            raise

    def _collect(self, seconds):
        waiting = {connection: rank for rank, connection in enumerate(self.connections)}
        results, failures = {}, {}
        deadline = time.monotonic() + seconds + 5 * GRACE_SECONDS  # a hung rank ends itself first, with its stack
        while waiting and (ready := wait(list(waiting), deadline - time.monotonic())):
            for connection in ready:
                rank = waiting.pop(connection)
                try:
                    succeeded, value = pickle.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    succeeded, value = False, "its process ended"
                (results if succeeded else failures)[rank] = value
            if failures:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        failures |= dict.fromkeys(waiting.values(), "it did not answer")
        if failures:
            raise RankError("\n".join(self._describe(rank, why) for rank, why in failures.items()))
        return [results[rank] for rank in range(self.size)]

    def _describe(self, rank, why):
        return f"rank {rank}: {why}\n{self.logs[rank].read_text(errors='replace')[-4000:]}".rstrip()


def _join(device, backend, store, rank, size):
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=size)


def _serve(connection, device):
    faulthandler.enable()
    torch.backends.cuda.matmul.allow_tf32 = False
    with contextlib.suppress(EOFError, ConnectionError):  # the test process has gone
        while True:
            request = connection.recv_bytes()
            try:
                function, args, seconds = pickle.loads(request)
                faulthandler.dump_traceback_later(seconds, exit=True)
                # Plain pickle: Connection.send would pass tensors through shared memory.
                reply = pickle.dumps((True, function(device, *args)))
            except Exception:
                reply = pickle.dumps((False, traceback.format_exc()))
            faulthandler.cancel_dump_traceback_later()
            connection.send_bytes(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), torch.device(sys.argv[2]))
    os._exit(0)  # an orderly shutdown could wait for peers that have gone
