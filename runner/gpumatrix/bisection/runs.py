"""Starts gpumatrix in the worktree, with the flags that the search was given."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpumatrix.agent.worker import own_code
from gpumatrix.bisection.worktree import Worktree
from gpumatrix.checkout.state import state_folder
from gpumatrix.errors import ExitCode, UsageError
from gpumatrix.matrix.load import load_matrix
from gpumatrix.matrix.model import Matrix
from gpumatrix.reports.ci_summary import CI_SUMMARY_VARIABLE
from gpumatrix.request import Request
from gpumatrix.runtimes.scratch import remove_tree
from gpumatrix.signals import stop_signals

# The commit's own modules must not hide ours. The pipe closes when the search ends, even by a kill.
_PROGRAM = """\
import sys; sys.path[:] = {path!a}
import os, runpy, signal, threading
threading.Thread(target=lambda: (os.read({pipe}, 1), os.kill(os.getpid(), signal.SIGTERM)), daemon=True).start()
runpy.run_module("gpumatrix", None, "__main__")
"""
_TAKES_LONG = re.compile(r"waiting for |preparing the image")


class Point(NamedTuple):
    """Something to try."""

    commit: str
    releases: tuple[str, ...] = ()  # for --with


class Runs:
    def __init__(
        self, request: Request, matrix: Matrix, worktree: Worktree, ends: Sequence[str], say: Callable[[str], None]
    ) -> None:
        """`ends` are the good commit and the bad one."""
        self.request, self.worktree, self._ends, self._say = request, worktree, ends, say
        self.folder = state_folder(matrix, "bisect")
        self._count = 0
        remove_tree(self.folder)
        specs = (spec for group in matrix.groups.values() for spec in group.images.values())
        # `install` builds each commit, and imports its files in its own way.
        packages = {} if any(spec.install for spec in specs) else worktree.packages
        top = worktree.users.top
        self._own_code = json.dumps({"home": str(top), "top": os.path.relpath(top, matrix.root), "packages": packages})

    def keep_to(self, group: str, entry: str | None, runtime: str | None, host: str | None) -> None:
        """Later runs go where the first one went, or else a change of place could be taken for a commit's doing."""
        narrowing = self.request.selection.narrowing
        narrowing = replace(narrowing, entries=(entry,)) if entry else narrowing
        selection = replace(self.request.selection, groups=(group,), narrowing=narrowing)
        on = (host,) if host else self.request.on
        self.request = replace(self.request, selection=selection, on=on, runtime=runtime)  # type: ignore[arg-type]

    def check_out(self, commit: str) -> Matrix:
        self.worktree.check_out(commit, self.request.selection, self._ends[1], is_end=commit in self._ends)
        return load_matrix(self.worktree.matrix_file)

    def test(self, point: Point, repeat: int) -> tuple[Path, str]:
        """At the commit that is checked out. Returns the folder of its reports, and its output."""
        request, narrowing = self.request, self.request.selection.narrowing
        self._count += 1
        out = self.folder / f"{self._count:02}-{point.commit[:10]}"
        values = {"case": request.case, "workers": request.workers, "baseline": request.baseline}
        values |= {"cache": request.cache, "test": narrowing.tests[0], "out": out, "repeat": repeat, "retries": 0}
        words = [f"--{flag}={value}" for flag, value in values.items() if value is not None]
        words += [f"--entry={entry}" for entry in narrowing.entries]
        words += [f"--env={own_code.VARIABLE}={self._own_code}", "--", *narrowing.paths, *narrowing.args]
        words += [word for pair in narrowing.expressions if pair[1] for word in pair]
        output = self._gpumatrix("run", point, words)
        out.mkdir(parents=True, exist_ok=True)
        (out / "output.txt").write_text(output, encoding="utf-8")
        return out, output

    def shell(self, point: Point, script: str) -> str:
        return self._gpumatrix("shell", point, ["--", "bash", "-c", script])

    def _gpumatrix(self, command: str, point: Point, words: Sequence[str]) -> str:
        request = self.request
        values: dict[str, Sequence[object]] = {
            "matrix": [self.worktree.matrix_file],
            "target": request.selection.targets,
            "group": request.selection.groups,
            "on": request.on,
            "runtime": [request.runtime],
            "python": [request.python],
            "image": [f"{target}={name}" if target else name for target, name in request.images.items()],
            "env": request.variables.words,
            "with": list({each.partition("==")[0]: each for each in (*request.releases, *point.releases)}.values()),
        }
        cell = [f"--{flag}={value}" for flag, some in values.items() for value in some if value]
        reading, writing = os.pipe()
        program = _PROGRAM.format(path=list(map(os.path.abspath, sys.path)), pipe=reading)
        with open(writing, "wb") as lifeline:
            with open(reading, "rb"):
                process = subprocess.Popen(
                    [sys.executable, "-c", program, command, *cell, *words],
                    cwd=self.worktree.matrix_file.parent,
                    env={**os.environ, CI_SUMMARY_VARIABLE: "0", "PWD": str(self.worktree.matrix_file.parent)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=(reading, self.worktree.lock),  # a later search waits for this run too
                    encoding="utf-8",
                    errors="replace",
                )
            lines = []
            try:
                for line in process.stdout or ():
                    lines.append(line)
                    if _TAKES_LONG.search(line) and line.startswith(("[", "waiting")):
                        self._say(f"  {line.rstrip()}")
                process.wait()
            except BaseException:
                with stop_signals():  # it must remove its containers before the worktree goes
                    lifeline.close()
                    process.communicate()
                raise
            finally:
                if process.stdout:
                    process.stdout.close()
        output = "".join(lines)
        if process.returncode == ExitCode.INTERRUPTED:
            raise KeyboardInterrupt
        if process.returncode == ExitCode.USAGE and self._count == 1:  # later, it is some commit's
            raise UsageError(output.rpartition("gpumatrix: ")[2].strip())
        return output
