"""A project's history, made in one call of git, and what a bisect must leave as it was."""

from __future__ import annotations

import subprocess
import textwrap

WHO = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]


def git(folder, *arguments, **options):
    command = ["git", *WHO, "-c", "protocol.file.allow=always", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, **options).stdout.strip()


class History:
    """Its first commit, "start", has the files that are in the folder."""

    def __init__(self, root):
        self.root, self._stream, self._marks, self._last = root, "", {}, None
        files = (path for path in root.rglob("*") if path.is_file())
        self.add("start", {str(path.relative_to(root)): path.read_text() for path in files})

    def add(self, name, files=None, *, after=None, merges=None):
        """A file that is None is deleted. A merge has only its first parent's files, and these."""
        mark = self._marks[name] = len(self._marks) + 1
        self._stream += f"commit refs/heads/main\nmark :{mark}\ncommitter A U Thor <a@example.invalid> {1e9 + mark:.0f}"
        self._stream += f" +0000\ndata {len(name)}\n{name}\n"
        self._stream += f"from :{self._marks[after or self._last]}\n" if self._last else ""
        self._stream += f"merge :{self._marks[merges]}\n" if merges else ""
        for path, text in {"notes.md": name, **(files or {})}.items():
            text = text and textwrap.dedent(text)
            self._stream += f"D {path}\n" if text is None else f"M 644 inline {path}\ndata {len(text)}\n{text}\n"
        self._last = name

    def count_to(self, last, changes):
        """Adds "commit 1" and so on, with the files that `changes` has for each number."""
        for number in range(1, last + 1):
            self.add(f"commit {number}", changes.get(number))
        return self.write()

    def write(self):
        """Returns each commit by its name."""
        git(self.root, "init", "-q", "--initial-branch=main")
        git(self.root, "fast-import", "--quiet", "--force", input=self._stream)
        git(self.root, "reset", "-q", "--hard")
        git(self.root, "clean", "-fdq")
        return dict(line.split(" ", 1)[::-1] for line in git(self.root, "log", "--format=%H %s").splitlines())


def users_files(root):
    """All of a checkout, with .git and the last run, but not a bisect's own output."""
    left_out = tuple(f".gpumatrix/{name}" for name in ("bisect/", "environments/", "builds/", "images/"))
    files = {str(path.relative_to(root)): path for path in root.rglob("*") if path.is_file()}
    contents = {name: path.read_bytes() for name, path in files.items() if not name.startswith(left_out)}
    # git writes an empty list whenever it deletes a ref, even one of a worktree's own.
    return contents | {".git/packed-refs": contents.get(".git/packed-refs", b"").partition(b"\n")[2]}
