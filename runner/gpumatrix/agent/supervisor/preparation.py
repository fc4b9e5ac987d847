"""What comes before a container's first test: the proof of hardware, the group's setup, the proof of its sanitizer."""

from __future__ import annotations

import os
import sys
from typing import Callable

from .. import processes
from ..channel import Channel
from ..protocol import FromChild, HelloMessage, Stage
from .child import Child, Children
from .host import HostConnection

_PROOF_TIME = 180.0  # a driver that is not persistent takes many seconds for each GPU
_STAGES = {
    "proof": "the GPU check",
    "setup": "setup",
    "turn": "the wait for compute-sanitizer",
    "sanitizer": "the check of compute-sanitizer",
}


class Preparation:
    def __init__(self, host: HostConnection, children: Children, hello: HelloMessage) -> None:
        self._host, self._children, self._hello = host, children, hello
        self.environment = {**os.environ, **hello["env"]}
        self.setup = "\n".join(hello["setup"])
        self._first_hello, self._had_driver = hello, bool(hello["gpus"]) and _may_open_driver()
        self._begin()

    def repeat(self, *, in_doubt: bool) -> None:
        """For a further round of a watch. The proof stands, unless the container has lost its devices since."""
        must_prove = in_doubt or (self._had_driver and not _may_open_driver())
        self._hello = {**self._first_hello, "setup": (), "gpus": self._first_hello["gpus"] if must_prove else []}
        self._begin()

    @property
    def may_be_kept(self) -> bool:
        """A sanitizer's turn would keep other containers waiting."""
        return self._has_succeeded and not self._hello["sanitizer"]

    def _begin(self) -> None:
        host, hello = self._host, self._hello
        self._has_succeeded = False
        self._stage: Stage = "proof"
        self._command = ""  # the one that setup is at
        self._is_ready = not (hello["setup"] or hello["sanitizer"] or hello["one_process"])
        if self._is_ready:  # pytest starts at once, beside the proof, but nothing comes of it until that holds
            host.send({"op": "ready"})
            host.withhold()
        if hello["gpus"]:
            self._start("proof", self._prove_gpus, _PROOF_TIME)
        else:
            self._after_proof()

    def _after_proof(self) -> None:
        self._host.release({"op": "proven"})
        if self._hello["setup"]:
            self._start("setup", self._run_setup, self._hello["setup_timeout"])
        else:
            self._after_setup()

    def _after_setup(self) -> None:
        """The sanitizer comes only now, since setup may install it."""
        if not self._hello["sanitizer"]:
            self._after_all()
            return
        from ..sanitizer import turns

        ticket = self._ticket = turns.Ticket()
        if ticket.is_up():
            self._after_turn()
        else:
            self._host.send({"op": "notice", "text": turns.WAITING})
            self._start("turn", lambda _: ticket.wait(), None)

    def _after_turn(self) -> None:
        self._start("sanitizer", self._prove_sanitizer, _PROOF_TIME)

    def _after_all(self) -> None:
        self._has_succeeded = True
        if not self._is_ready:
            self._host.send({"op": "ready"})

    def _start(self, stage: Stage, step: Callable[[Channel], str | None], seconds: float | None) -> None:
        """In a throwaway child. It has no reaper, so that a server which setup starts lives on."""
        self._stage = stage
        child = self._children.add(self._from_step)
        child.set_deadline(seconds)
        child.reaper = child.pid = os.fork()
        if child.pid:
            return
        try:
            channel = Channel(child.folder)
            os.environ.update(self.environment)
            failure = step(channel)
            channel.send({"op": "step_done", "failure": failure, "environment": self.environment})
        except KeyboardInterrupt:  # once this ends they get another, which would break into their `finally` blocks
            processes.wait_until_gone(processes.descendants(os.getpid()), processes.TIME_AFTER_CTRL_C)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            sys.stderr.flush()
        finally:
            os._exit(0)

    def _from_step(self, child: Child, message: FromChild) -> None:
        if message["op"] == "setup_command":
            self._command = message["text"]
            return
        output = child.evidence(None)["output"]
        child.close()
        if message["op"] == "step_done":
            failure, self.environment = message["failure"], message["environment"]
        elif child.overdue and self._stage == "setup":
            limit = self._hello["setup_timeout"]
            failure = f"setup was still running after {limit:g} s (setup_timeout): {self._command}"
        else:
            failure = f"{_STAGES[self._stage]} {'did not finish in time' if child.overdue else 'died'}"
        if failure:
            self._host.release({"op": "unusable", "stage": self._stage, "reason": failure, "detail": output})
        else:
            following = {"proof": self._after_proof, "setup": self._after_setup, "turn": self._after_turn}
            following.get(self._stage, self._after_all)()

    # The steps. Each runs in its child, and returns why it failed, if it did.

    def _prove_gpus(self, _: Channel) -> str | None:
        from .. import cuda

        leased = self._hello["gpus"]
        try:
            seen = cuda.prove()
        except cuda.DriverError as error:
            return f"the container cannot use {', '.join(leased)}: {error}"
        if sorted(seen) != sorted(uuid.partition("-")[2].lower() for uuid in leased):
            others = ", ".join(f"GPU-{uuid}" for uuid in seen) or "no GPU"
            return f"the container was given {', '.join(leased)}, but sees {others}"
        return None

    def _run_setup(self, channel: Channel) -> str | None:
        from ..shell import Shell

        workdir = self._hello["workdir"]
        # Setup may be what makes the folder.
        shell = Shell(self._children.scratch, "setup", workdir if os.path.isdir(workdir) else ".")
        for command in self._hello["setup"]:
            channel.send({"op": "setup_command", "text": command})
            if failure := shell.run(command):
                return f"setup {failure}: {command}"
        environment = self.environment = shell.saved()[1]
        if self._hello["gpus"] and environment.get("CUDA_VISIBLE_DEVICES") != os.environ.get("CUDA_VISIBLE_DEVICES"):
            return "setup changed CUDA_VISIBLE_DEVICES; remove that, and use `gpus` to get more GPUs"
        return None

    def _prove_sanitizer(self, _: Channel) -> str | None:
        from ..sanitizer.proof import why_unusable

        return why_unusable(str(self._hello["sanitizer"]), self._hello["sanitizer_args"], self._children.scratch)


def _may_open_driver() -> bool:
    """A running container can lose this right, as when systemd reloads."""
    try:
        os.close(os.open("/dev/nvidiactl", os.O_RDWR))
    except OSError:
        return False
    return True
