"""What comes before a container's first test: the proof of hardware, the group's setup, the proof of its sanitizer."""

from __future__ import annotations

import os
import sys
import traceback
from typing import TYPE_CHECKING, Callable

from .child import Child
from .protocol import Message
from .shell import Shell
from .slot import Slot

if TYPE_CHECKING:
    from .supervisor import Supervisor

_PROOF_TIME = 180.0  # a driver that is not persistent takes many seconds for each GPU
_STAGES = {
    "proof": "the GPU check",
    "setup": "setup",
    "turn": "the wait for compute-sanitizer",
    "sanitizer": "the check of compute-sanitizer",
}


class Preparation:
    def __init__(self, supervisor: Supervisor, hello: Message) -> None:
        self._supervisor, self._hello = supervisor, hello
        self.environment: dict[str, str] = {**os.environ, **hello["env"]}
        self._stage = "proof"
        self._command = ""  # the one that setup is at
        self._is_ready = not (hello["setup"] or hello["sanitizer"] or hello["one_process"])
        if self._is_ready:  # pytest starts at once, beside the proof, but nothing comes of it until that holds
            supervisor.tell_host({"op": "ready"})
            supervisor.withhold()
        if hello["gpus"]:
            self._run(self._prove, _PROOF_TIME)
        else:
            self._set_up()

    def _set_up(self) -> None:
        self._supervisor.release({"op": "proven"})
        self._stage = "setup"
        if self._hello["setup"]:
            self._run(self._run_setup, self._hello["setup_timeout"])
        else:
            self._go_on()

    def _go_on(self) -> None:
        if self._hello["sanitizer"] and self._stage == "setup":  # after setup, which may install it
            self._stage = "turn"
            self._queue_for_sanitizer()
        elif self._stage == "turn":
            self._stage = "sanitizer"
            self._run(self._prove_sanitizer, _PROOF_TIME)
        elif not self._is_ready:
            self._supervisor.tell_host({"op": "ready"})

    def _queue_for_sanitizer(self) -> None:
        from .sanitizer import turns

        self._ticket = turns.Ticket()
        if self._ticket.is_up():
            self._go_on()
        else:
            self._supervisor.tell_host({"op": "notice", "text": turns.WAITING})
            self._run(self._await_turn, None)

    def _run(self, step: Callable[[], Message], seconds: float | None) -> None:
        """In a throwaway child. It has no keeper, so that a server which setup starts lives on."""
        child = self._supervisor.new_child(self._step_ended)
        child.allow(seconds)
        child.keeper = child.pid = os.fork()
        if child.pid:
            return
        try:
            slot = self._slot = Slot(child.folder)
            os.environ.update(self.environment)
            slot.send({"op": "done", **step()})
        except KeyboardInterrupt:
            pass
        except BaseException:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(0)

    def _step_ended(self, child: Child, message: Message) -> None:
        if message["op"] == "command":
            self._command = message["text"]
            return
        output = child.remains(None)["output"]
        child.close()
        reason = message.get("reason")
        if message["op"] == "exit":
            what = _STAGES[self._stage]
            reason = f"{what} did not finish in time" if child.overdue else f"{what} died"
            if child.overdue and self._stage == "setup":
                limit = self._hello["setup_timeout"]
                reason = f"setup was still running after {limit:g} s (setup_timeout): {self._command}"
        if reason:
            self._supervisor.release({"op": "unusable", "stage": self._stage, "reason": reason, "detail": output})
        elif self._stage == "proof":
            self._set_up()
        else:
            self.environment = message.get("environment", self.environment)
            self._go_on()

    def _prove(self) -> Message:
        from . import cuda

        leased = self._hello["gpus"]
        try:
            seen = cuda.prove()
        except cuda.DriverError as error:
            return {"reason": f"the container cannot use {', '.join(leased)}: {error}"}
        if sorted(seen) != sorted(uuid.partition("-")[2].lower() for uuid in leased):
            others = ", ".join(f"GPU-{uuid}" for uuid in seen) or "no GPU"
            return {"reason": f"the container was given {', '.join(leased)}, but sees {others}"}
        return {}

    def _await_turn(self) -> Message:
        self._ticket.wait()
        return {}

    def _prove_sanitizer(self) -> Message:
        from .sanitizer.proof import objection

        return {"reason": objection(self._hello["sanitizer"], self._hello["sanitizer_args"], self._supervisor.scratch)}

    def _run_setup(self) -> Message:
        workdir = self._hello["workdir"]
        # Setup may be what makes the folder.
        shell = Shell(self._supervisor.scratch, "setup", workdir if os.path.isdir(workdir) else ".")
        for command in self._hello["setup"]:
            self._slot.send({"op": "command", "text": command})
            if failure := shell.run(command):
                return {"reason": f"setup {failure}: {command}"}
        environment = shell.saved()[1]
        if self._hello["gpus"] and environment.get("CUDA_VISIBLE_DEVICES") != os.environ.get("CUDA_VISIBLE_DEVICES"):
            return {"reason": "setup changed CUDA_VISIBLE_DEVICES; remove that, and use `gpus` to get more GPUs"}
        return {"environment": environment}
