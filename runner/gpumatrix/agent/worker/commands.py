"""The worker of a `commands` group: each command is one test."""

from __future__ import annotations

import os
import re
import time

from ..channel import Channel
from ..clipping import read_output
from ..protocol import FINISH, CommandsSpec, TryResult
from ..sanitizer import log as sanitizer
from ..shell import Shell

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_IDLE = r"\d+ (?:skipped|deselected|warnings?)"
# pytest's last line; or under -qq, which has none, a row of nothing but skips.
_RAN_NOTHING = re.compile(rf"^=* ?(no tests ran|{_IDLE}(?:, {_IDLE})*) in \d+\.\d+s", re.MULTILINE)
_ONLY_SKIPS = re.compile(r"(?<!%\]\n)^(?:s+ +\[ *\d\d?%\]\n)*s+ +\[100%\]$", re.MULTILINE)


def run_commands(channel: Channel, spec: CommandsSpec) -> None:
    order = channel.next_order()
    assert order["op"] == "work"
    worker = channel.worker = order["worker"]
    if spec["live"]:
        channel.go_live(prints=True)
    shell = Shell(spec["scratch"], "commands", ".")
    channel.send({"op": "working", "worker": worker, "pid": os.getpid()})
    while (index := channel.next_record(idle=True, pooled=False)) != FINISH:
        if index < 0:
            continue
        channel.subject = spec["commands"][index]
        channel.forget_output()
        channel.send({"op": "start", "worker": worker, "test": index})
        started = time.monotonic()
        failure = shell.run(spec["commands"][index])
        output, duration = read_output(channel.folder), time.monotonic() - started
        result: TryResult = {**_judge(failure, output), "duration": duration, "output": output}
        result["retire"] = bool(spec["sanitizer"]) and sanitizer.has_report(channel.folder)
        if artifacts := channel.set_artifacts_aside():
            result["artifacts"] = artifacts
        channel.send({"op": "result", "worker": worker, "test": index, **result})
        if result["retire"]:
            break
    channel.send({"op": "finishing"})


def _judge(failure: str | None, output: str) -> TryResult:
    if failure:
        return {"outcome": "failed", "message": f"the command {failure}"}
    text = _COLOUR.sub("", output)
    summary = _RAN_NOTHING.search(text)
    if summary or _ONLY_SKIPS.search(text):
        message = f"pytest ran no test ({summary[1] if summary else 'all skipped'})"
        return {"outcome": "skipped", "message": message, "ran_nothing": True}
    return {"outcome": "passed"}
