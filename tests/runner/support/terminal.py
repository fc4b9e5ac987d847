"""gpumatrix in a real terminal, typed at as a user would."""

from __future__ import annotations

import contextlib
import io
import re
import signal
import sys
import termios

import pexpect

from support.project import Finished

_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


class Terminal:
    """`with Terminal(project, "run", "--out", "out") as terminal`: wait for text, type, and at last `finish()`."""

    def __init__(self, project, *arguments, program="gpumatrix", size=(40, 120), out="out"):
        self._out = project.root / out
        env = {name: value for name, value in project.env.items() if name not in ("COLUMNS", "LINES")}
        self.child = pexpect.spawn(
            sys.executable,
            ["-m", program, *map(str, arguments)],
            cwd=project.root,
            env={**env, "TERM": "xterm"},
            dimensions=size,
            timeout=project.patience,
            encoding="utf-8",
            codec_errors="replace",
        )
        self.child.delaybeforesend = None
        self.child.logfile_read = self._read = io.StringIO()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(pexpect.ExceptionPexpect):
            if self.child.isalive():  # after a failure; it gets the time to remove its containers
                self.child.kill(signal.SIGTERM)
                self.child.expect([pexpect.EOF, pexpect.TIMEOUT], timeout=30)
            self.child.close(force=True)

    @property
    def output(self):
        """All that was read so far, without colours and cursor movements."""
        return _CONTROLS.sub("", self._read.getvalue())

    @property
    def is_ordinary(self):
        """Whether it echoes, edits lines and makes a signal of Ctrl-C, as a shell expects to find it."""
        wanted = termios.ECHO | termios.ICANON | termios.ISIG
        return termios.tcgetattr(self.child.child_fd)[3] & wanted == wanted

    def wait_for(self, pattern):
        """Read up to the next match of a regular expression, and return what came before it and the match."""
        found = self.child.expect([pattern, pexpect.EOF, pexpect.TIMEOUT])
        assert found == 0, f"{'it ended' if found == 1 else 'gave up waiting'} before {pattern!r}:\n{self.output}"
        return _CONTROLS.sub("", self.child.before + self.child.after)

    def type(self, keys):
        self.child.send(keys)

    def enter(self, line=""):
        self.type(line + "\r")

    def control(self, letter):
        self.child.sendcontrol(letter)

    def resize(self, rows, columns):
        self.child.setwinsize(rows, columns)

    def finish(self):
        """Wait for the end. The terminal must have been left as it was found."""
        assert self.child.expect([pexpect.EOF, pexpect.TIMEOUT]) == 0, f"it did not end:\n{self.output}"
        assert self.is_ordinary, self.output
        self.child.wait()
        code = -self.child.signalstatus if self.child.exitstatus is None else self.child.exitstatus
        return Finished(code, self.output, self._out)


class Watch(Terminal):
    """`run --watch`."""

    def __init__(self, project, *arguments, **options):
        super().__init__(project, *(arguments or ("run", "--watch", "--out", "out")), **options)
        self.project = project

    def round(self):
        """Waits until it waits, and returns the last round with all that was shown since the wait before."""
        shown = self.wait_for(r"watch: waiting for a file.*\n")
        assert "\nTraceback" not in shown, shown
        return Finished(None, shown, self._out)

    def save(self, name, text):
        """As editors do, so that no half of it is ever seen."""
        self.project.write(f"{name}~", text).rename(self.project.root / name)

    def after_saving(self, name, text):
        self.save(name, text)
        return self.round()
