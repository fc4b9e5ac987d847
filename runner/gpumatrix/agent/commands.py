"""The worker of a `commands` group: each command is one test."""

from __future__ import annotations

import os
import re
import time

from . import artifacts
from .clipping import read_output
from .protocol import FINISH, Message
from .sanitizer import log as sanitizer
from .shell import Shell
from .slot import Slot

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_IDLE = r"\d+ (?:skipped|deselected|warnings?)"
# pytest's last line; or under -qq, which has none, a row of nothing but skips.
_RAN_NOTHING = re.compile(rf"^=* ?(no tests ran|{_IDLE}(?:, {_IDLE})*) in \d+\.\d+s", re.MULTILINE)
_ONLY_SKIPS = re.compile(r"(?<!%\]\n)^(?:s+ +\[ *\d\d?%\]\n)*s+ +\[100%\]$", re.MULTILINE)


def run_commands(slot: Slot, spec: Message) -> None:
    shell = Shell(spec["scratch"], "commands", ".")
    slot.send({"op": "working", "pid": os.getpid()})
    while (index := slot.next_record(idle=True)) != FINISH:
        if index < 0:
            continue
        slot.forget_output()
        slot.send({"op": "start", "test": index})
        started = time.monotonic()
        failure = shell.run(spec["commands"][index])
        output = read_output(slot.folder)
        result = {"op": "result", "test": index, "duration": time.monotonic() - started, "output": output}
        retires = bool(spec["sanitizer"]) and sanitizer.has_news(slot.folder)
        slot.send({**result, **_judge(failure, output), **artifacts.set_aside(slot.folder), "retire": retires})
        if retires:
            break
    slot.send({"op": "finishing"})


def _judge(failure: str | None, output: str) -> Message:
    if failure:
        return {"outcome": "failed", "message": f"the command {failure}"}
    text = _COLOUR.sub("", output)
    summary = _RAN_NOTHING.search(text)
    if summary or _ONLY_SKIPS.search(text):
        message = f"pytest ran no test ({summary[1] if summary else 'all skipped'})"
        return {"outcome": "skipped", "message": message, "ran_nothing": True}
    return {"outcome": "passed"}
