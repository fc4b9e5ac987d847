"""The matrix as nox sessions. In a noxfile:

import gpumatrix.nox

gpumatrix.nox.sessions()
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import nox
import nox.command

from gpumatrix.checkout.state import read_state, state_folder
from gpumatrix.cli.destination import read_leniently, state_folder_of
from gpumatrix.cli.parser import flags_by_command
from gpumatrix.errors import GpumatrixError
from gpumatrix.events import json_files
from gpumatrix.events.secrets import masker_for
from gpumatrix.execution.rerun import runs_in
from gpumatrix.matrix.load import find_matrix, load_matrix
from gpumatrix.matrix.model import Matrix
from gpumatrix.output.ownership import is_report
from gpumatrix.output.stale import withdraw
from gpumatrix.verdict.agreement import differs_from_source
from gpumatrix.verdict.judge import NO_MATCH, Criteria, judge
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
            given = read_leniently(sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else [])
            withdraw_all(state_folder_of(None if matrix is None else os.fspath(matrix)), given.out, given.inputs)
        print(f"gpumatrix: {error}", file=sys.stderr)
        raise SystemExit(int(error.exit_code)) from None
    cells = [
        (target, group) for target in loaded.targets for group in loaded.groups.values() if target in group.targets
    ]
    tags = {name: [name, *filter(None, [target.family])] for name, target in loaded.targets.items()}
    ran: list[Path] = []  # the test sessions' folders, in this call of nox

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
        [
            # An optional group runs only when it is named.
            nox.param(t, g.name, id=f"{t}-{g.name}", tags=[g.name, *(() if g.optional else (*tags[t], *g.tags))])
            for t, g in cells
        ],
    )
    def test(session: nox.Session, target: str, group: str) -> None:
        """Run one group on one target."""
        out = session_folder(loaded, target, group, value_of("--out", session.posargs))
        ran.append(out)
        if any(value_of(flag, session.posargs) for flag in ("--target", "--group", "--tag")):
            withdraw(out, read_leniently(session.posargs).inputs, runs_tests=True)
            session.error("this session is one cell; choose sessions with -s or -t, or pass that to -s matrix")
        try:
            _call(session, loaded, "run", session.posargs, ["--target", target, "--group", group, "--out", _shown(out)])
        except nox.command.CommandFailed as failure:
            if not matched_nothing(out):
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
        out = value_of("--out", session.posargs)
        given = [] if ran else [word for word in session.posargs if os.path.isdir(word) and word != out]
        folders = [] if given else ran or current_folders(loaded)
        if not given and not folders:
            inputs = read_leniently(session.posargs).inputs
            withdraw(Path(out) if out else loaded.state_dir / "report", inputs, runs_tests=False)
            session.error("no test session has run on this source; run some first, or name folders after --")
        _call(session, loaded, "report", session.posargs, list(map(_shown, folders)), keep_words=not ran)


def _call(
    session: nox.Session,
    matrix: Matrix,
    command: str,
    posargs: Sequence[str],
    own: Sequence[str] = (),
    keep_words: bool = False,
) -> None:
    where = [] if matrix.path == Path.cwd() / "matrix.yaml" else ["--matrix", _shown(matrix.path)]
    arguments = [command, *where, *for_command(command, posargs, own, keep_words=keep_words)]
    # A signal may reach nox alone. It passes on a KeyboardInterrupt, as SIGTERM, and nothing else.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        program = [sys.executable, "-m", "gpumatrix"]
        session.run(*program, *arguments, external=True, interrupt_timeout=0, terminate_timeout=_STOP_SECONDS)
    finally:
        signal.signal(signal.SIGTERM, before)


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def session_folder(matrix: Matrix, target: str, group: str, out: str | None) -> Path:
    return (Path(out) if out else state_folder(matrix, "sessions")) / f"{target}-{group}"


def current_folders(matrix: Matrix) -> list[Path]:
    """Those whose run was of the source as it is now."""
    source = read_state(matrix, is_report)
    now = source.commit, source.digest, masker_for(matrix).data(source.checkout)
    folders = sorted(state_folder(matrix, "sessions").glob("*"))
    return [folder for folder in folders if any(not differs_from_source(run.header, *now) for run in runs_in(folder))]


def withdraw_all(state: Path, out: str | None, inputs: Sequence[Path]) -> None:
    """When no session can start, and it is not known which were asked for."""
    for folder in [Path(out)] if out else [state / "run", state / "report", *state.glob("sessions/*")]:
        withdraw(folder, inputs, runs_tests=True)


def matched_nothing(folder: Path) -> bool:
    """Whether all that is wrong with its run is that a filter left it no test."""
    if not (folder / json_files.FILE_NAME).exists():
        return False
    verdict = judge(runs_in(folder), Criteria())
    return verdict.problems == (NO_MATCH,) and all(cell.status is CellStatus.DESELECTED for cell in verdict.cells)


def value_of(flag: str, posargs: Sequence[str]) -> str | None:
    for word, following in zip(posargs, [*posargs[1:], ""], strict=False):
        if word.partition("=")[0] == flag:
            return word.partition("=")[2] or following
    return None


def for_command(command: str, posargs: Sequence[str], fixed: Sequence[str], *, keep_words: bool = False) -> list[str]:
    """Every selected session gets the same arguments, so each takes those that it knows. `fixed` ones win."""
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
