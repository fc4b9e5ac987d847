"""Asks git about the user's commits, and checks the two between which a search runs."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from gpumatrix.errors import InfrastructureError, UsageError

# The user's hooks are for their own work, and no setting of theirs may reach beyond the worktree.
_SETTINGS = ("core.hooksPath=/dev/null", "core.fsmonitor=false", "submodule.recurse=false", "gc.auto=0")
_UNSHALLOW = "`git fetch --unshallow` gets the rest"


def forget_callers_repository() -> None:
    """Within a hook or `git rebase --exec`, these would turn every command on the user's own index and files."""
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX"):
        os.environ.pop(name, None)


class Repository:
    def __init__(self, top: Path) -> None:
        self.top = top

    def ask(self, *arguments: str | Path) -> str | None:
        """None if git says no."""
        done = self._git(*arguments)
        return None if done.returncode else os.fsdecode(done.stdout)

    def do(self, *arguments: str | Path) -> str:
        done = self._git(*arguments)
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())
            raise InfrastructureError(f"`git {arguments[0]}` failed in {self.top}: {said}")
        return os.fsdecode(done.stdout)

    def names(self, command: str, *arguments: str | Path) -> list[str]:
        return list(filter(None, self.do(command, "-z", *arguments).split("\0")))

    def commits(self, *arguments: str) -> list[str]:
        """The newest first."""
        return self.do("rev-list", "--topo-order", *arguments).split()

    def parents(self, commit: str) -> list[str]:
        return self.do("rev-parse", f"{commit}^@").split()

    def descends(self, commit: str, ancestor: str) -> bool:
        return self.ask("merge-base", "--is-ancestor", ancestor, commit) is not None

    def merge_base(self, one: str, other: str) -> str:
        return (self.ask("merge-base", one, other) or "").strip()

    def describe(self, commit: str, form: str = "%s") -> str:
        return self.do("log", "-1", "--no-show-signature", "--date=short", f"--format={form}", commit, "--").strip()

    def resolve(self, ref: str, what: str) -> str:
        if found := self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"):
            return found.strip()
        fix = f"This clone is shallow, and {_UNSHALLOW}" if self._is_shallow() else "Fetch it, or name another"
        raise UsageError(f"{what} is {ref}, and git knows no such commit here. {fix}.")

    def check_range(self, good: str, bad: str) -> None:
        is_ancestor = self.descends(bad, good)
        if not is_ancestor and self.descends(good, bad):
            raise UsageError(
                f"The good commit {short(good)} is newer than the bad one, {short(bad)}. Give an older one as --good."
            )
        if self._is_shallow() and (not is_ancestor or self.commits("--max-parents=0", f"{good}..{bad}")):
            raise UsageError(f"This clone is shallow, and lacks commits before {short(bad)}. {_UNSHALLOW}.")
        if not is_ancestor:
            base = self.merge_base(good, bad)
            fix = f"Try the last that they share, with `--good {short(base)}`" if base else "They share no history"
            raise UsageError(f"The good commit {short(good)} is not an ancestor of the bad one, {short(bad)}. {fix}.")

    def _is_shallow(self) -> bool:
        return self.ask("rev-parse", "--is-shallow-repository") == "true\n"

    def _git(self, *arguments: str | Path) -> subprocess.CompletedProcess[bytes]:
        settings = [word for setting in _SETTINGS for word in ("-c", setting)]
        command = ["git", "--no-optional-locks", "--literal-pathspecs", *settings, *arguments]
        return subprocess.run(command, cwd=self.top, stdin=subprocess.DEVNULL, capture_output=True)


def short(commit: str) -> str:
    return commit[:10]
