"""The matrix as nox sessions. In a noxfile:

import gpumatrix.nox

gpumatrix.nox.sessions()
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import nox
import nox.command

from gpumatrix.checkout.state import read_state, state_folder
from gpumatrix.cli.parser import flags_by_command, peek
from gpumatrix.errors import GpumatrixError
from gpumatrix.events import json_files
from gpumatrix.events.secrets import masker_for
from gpumatrix.matrix.load import find_matrix, load_matrix
from gpumatrix.matrix.model import Group, Matrix
from gpumatrix.output.folder import is_report
from gpumatrix.output.runs import runs_in
from gpumatrix.output.stale import state_dir_of, withdraw
from gpumatrix.signals import interrupted_by, stop_signals
from gpumatrix.verdict.judge import NO_MATCH, Criteria, judge
from gpumatrix.verdict.mergeable import differs_from_source
from gpumatrix.verdict.model import CellStatus

__all__ = ["sessions"]

_STOP_SECONDS = 30.0  # nox would kill a child after half a second, and leave its containers


def sessions(matrix: str | os.PathLike[str] | None = None) -> None:
    """Register `matrix` (the default), `build(TARGET)`, `test(TARGET-GROUP)` and `report`.

    `matrix` is the matrix file; without it, matrix.yaml is searched upwards from the noxfile.
    """
    try:
        loaded = load_matrix(find_matrix(None if matrix is None else Path(matrix), Path.cwd()))
    except GpumatrixError as error:
        if not {"-l", "--list", "--list-sessions"} & set(sys.argv):
            _withdraw_all(state_dir_of(matrix))
        print(f"gpumatrix: {error}", file=sys.stderr)
        raise SystemExit(int(error.exit_code)) from None
    cells = [
        (target, group) for target in loaded.targets for group in loaded.groups.values() if target in group.targets
    ]
    tags = {name: [name, *filter(None, [target.family])] for name, target in loaded.targets.items()}
    ran: list[Path] = []  # the test sessions' folders, in this call of nox

    def tags_of_cell(target: str, group: Group) -> list[str]:
        """What is optional runs only when it is named."""
        of_group = [] if loaded.targets[target].optional else [group.name, *(() if group.optional else group.tags)]
        return [*of_group, *(() if group.optional else tags[target])]

    @nox.session(name="matrix", python=False)
    def everything(session: nox.Session) -> None:
        """Run all that this machine can, and print the table."""
        _call(session, loaded, "run", session.posargs)

    @nox.session(python=False, default=False)
    @nox.parametrize("target", [nox.param(name, id=name, tags=tags[name]) for name in dict(cells)])
    def build(session: nox.Session, target: str) -> None:
        """Build a target's image."""
        only_optional = all(group.optional for name, group in cells if name == target)
        _call(session, loaded, "build", session.posargs, ["--target", target, *["--optional"] * only_optional])

    @nox.session(python=False, default=False)
    @nox.parametrize(
        "target,group",
        [nox.param(t, g.name, id=f"{t}-{g.name}", tags=tags_of_cell(t, g)) for t, g in cells],
    )
    def test(session: nox.Session, target: str, group: str) -> None:
        """Run one group on one target."""
        given = peek(session.posargs)
        out = Path(given.out or state_folder(loaded, "sessions"), f"{target}-{group}")
        ran.append(out)
        if any(word.partition("=")[0] in ("--target", "--group", "--tag") for word in session.posargs):
            withdraw(out, given.inputs, runs_tests=True)
            session.error("this session is one cell; choose sessions with -s or -t, or pass that to -s matrix")
        cell = ["--target", target, "--group", group, "--out", _relative(out)]
        try:
            _call(session, loaded, "run", session.posargs, cell)
        except nox.command.CommandFailed as failure:
            if not _matched_nothing(out):
                raise
            # As with pytest, a filter need only match somewhere. The report fails if it matched nowhere.
            try:
                session.notify("report", posargs=session.posargs)
            except ValueError:  # under -j, where no session can speak for the others
                raise failure from None
            session.skip("the filter leaves it no test")

    @nox.session(python=False, default=False)
    def report(session: nox.Session) -> None:
        """Merge the test sessions' results, or the folders given after --."""
        given = peek(session.posargs)
        names_folders = not ran and any(os.path.isdir(word) and word != given.out for word in session.posargs)
        folders = [] if names_folders else ran or _current_folders(loaded)
        if not names_folders and not folders:
            withdraw(Path(given.out or loaded.state_dir / "report"), given.inputs, runs_tests=False)
            session.error("no test session has run on this source; run some first, or name folders after --")
        _call(session, loaded, "report", session.posargs, list(map(_relative, folders)), keep_words=not ran)


def _call(
    session: nox.Session,
    matrix: Matrix,
    command: str,
    posargs: Sequence[str],
    own: Sequence[str] = (),
    keep_words: bool = False,
) -> None:
    where = [] if matrix.path == Path.cwd() / "matrix.yaml" else ["--matrix", _relative(matrix.path)]
    arguments = [command, *where, *_arguments_for(command, posargs, own, keep_words=keep_words)]
    # A signal may reach nox alone. It passes on a KeyboardInterrupt, as SIGTERM, and nothing else.
    # A watch decides for itself what Ctrl-C means.
    with stop_signals(hang_up=False) if "--watch" in arguments else nullcontext(), interrupted_by(signal.SIGTERM):
        program = [sys.executable, "-m", "gpumatrix"]
        session.run(*program, *arguments, external=True, interrupt_timeout=0, terminate_timeout=_STOP_SECONDS)


def _arguments_for(
    command: str, posargs: Sequence[str], fixed: Sequence[str], *, keep_words: bool = False
) -> list[str]:
    """Sorts what follows `nox --` into this command's flags and pytest's arguments. `fixed` ones win.

    Every selected session gets the same arguments, so the flags of other commands are dropped.
    """
    flags = flags_by_command()
    takes_value = {flag: takes for known in flags.values() for flag, takes in known.items()}
    own: list[str] = []
    rest: list[str] = []
    words = iter(posargs)
    for word in words:
        flag, equals, _ = word.partition("=")
        if word == "--":
            rest += words
        elif flag in takes_value:
            value = [next(words, "")] if takes_value[flag] and not equals else []
            own += [word, *value] if flag in flags[command] else []
        else:
            rest.append(word)
    own += fixed
    if command == "run":
        return [*own, "--", *rest] if rest else own
    return [*rest, *own] if keep_words else own


def _relative(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _current_folders(matrix: Matrix) -> list[Path]:
    """The folders of earlier test sessions whose run was of the source as it is now."""
    source = read_state(matrix, is_report)
    now = source.commit, source.digest, masker_for(matrix).data(source.checkout)
    folders = sorted(state_folder(matrix, "sessions").glob("*"))
    return [folder for folder in folders if any(not differs_from_source(run.header, *now) for run in runs_in(folder))]


def _matched_nothing(folder: Path) -> bool:
    """Whether all that is wrong with its run is that a filter left it no test."""
    if not (folder / json_files.FILE_NAME).exists():
        return False
    verdict = judge(runs_in(folder), Criteria())
    return verdict.problems == (NO_MATCH,) and all(cell.status is CellStatus.DESELECTED for cell in verdict.cells)


def _withdraw_all(state_dir: Path) -> None:
    """When no session can start, and it is not known which were asked for."""
    given = peek(sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else [])
    usual = [state_dir / "run", state_dir / "report", *state_dir.glob("sessions/*")]
    for folder in [Path(given.out)] if given.out else usual:
        withdraw(folder, given.inputs, runs_tests=True)
