"""From a step's shell lines to pytest sessions, or where they do more than that, to commands."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpumatrix.planning.command_lines import Call, assignment, calls_in, pytest_arguments, read_arguments

_JOB = r"""["']?\$\{?BUILDKITE_PARALLEL_JOB(?:_COUNT)?\}?["']?"""
_SHARD_FLAG = re.compile(rf"(?:\s|\\\n)+--(?:shard-id[= ]{_JOB}|num-shards[= ](?:{_JOB}|[0-9]+\b))")
_INSTALLER = r"(?:sudo )?(?:(?:uv |python[0-9.]* -m )?pip[0-9.]*|apt|apt-get|conda|mamba|micromamba)"
_INSTALLS = re.compile(rf"{_INSTALLER} (?:\S+ )*?(?:install|uninstall|update|remove)\b")
_PREPARES = re.compile(rf"(?:{_INSTALLER}|export|set|unset|mkdir|ulimit|echo|nvidia-smi)(?: |$)")
_VERBOSITY = re.compile(r"-[vs]+")  # every test's output and outcome are recorded anyway


@dataclass(frozen=True)
class PytestCall:
    tests: list[str]  # relative to the matrix
    args: list[str]
    env: dict[str, str]
    workdir: str


@dataclass
class PytestScript:
    """A step that only prepares, and then runs pytest."""

    workdir: str  # where setup runs
    env: dict[str, str] = field(default_factory=dict)
    setup: list[str] = field(default_factory=list)
    sessions: list[PytestCall] = field(default_factory=list)


def unescaped(text: str) -> str:
    """Buildkite takes `$$` and `\\$` for a `$` that it is not to fill in."""
    return re.sub(r"[$\\]\$", "$", text)


def shell_line(line: str, *, vllm: bool) -> str:
    """Undoes Buildkite's escapes, and takes out the flags that shard, which gpumatrix does itself."""
    line = re.sub(r" \\ (?=\S)", " ", unescaped(line.strip()))  # a continued line that YAML folded
    if vllm and not re.search(r'(?<!\\)"', line):
        line = line.replace('\\"', '"')  # its template puts the line in double quotes
    # A count that stayed behind would leave pytest with the first shard alone.
    return _SHARD_FLAG.sub("", line) if re.search(rf"py\.?test.*--shard-id[= ]{_JOB}", line, re.DOTALL) else line


def installs(lines: Sequence[str]) -> bool:
    return any(_INSTALLS.match(" ".join(call.words)) for line in lines for call in calls_in(line))


def in_project(path: str, folder: str, workspace: str | None) -> str:
    """Relative to the matrix, unless it lies outside the workspace."""
    path = posixpath.normpath(posixpath.join(folder, path))
    return posixpath.relpath(path, workspace) if workspace and f"{path}/".startswith(f"{workspace}/") else path


def as_commands(lines: Sequence[str]) -> list[str]:
    """One for each line, so that each has a result, unless the lines make up loops or conditions."""
    commands = []
    for line in lines:
        calls = calls_in(line)
        if not any(call.then in (";", "\n") for call in calls):
            commands += [line] * bool(calls)
        elif any(call.structured for call in calls):
            return ["\n".join(lines)]
        else:
            commands += map(_text, _cut(calls, (";", "\n")))
    return commands


def as_script(lines: Sequence[str], workdir: str, workspace: str | None) -> PytestScript | None:
    script = PytestScript(workdir)
    folders = [workdir]
    later_exports: dict[str, str] = {}
    for piece in (piece for line in lines for piece in _cut(calls_in(line), ("&&", ";", "\n"))):
        call = piece[0]
        if any(part.structured for part in piece):
            return None
        program, *rest = call.words or [""]
        plain = len(piece) == 1 and call.literal and call.then != "&"
        if plain and (arguments := pytest_arguments(call.words)) is not None:
            if _needs_the_shell(arguments):
                return None
            session = _session(arguments, {**later_exports, **call.variables}, folders[-1], workspace)
            script.sessions.append(session)
        elif plain and program in ("cd", "pushd") and len(rest) == 1 and rest[0] != "-":
            here = folders[-1] if program == "pushd" else folders.pop()
            folders.append(in_project(rest[0], here, workspace))
        elif plain and program == "popd" and len(folders) > 1:
            folders.pop()
        elif plain and program == "export" and (exported := _exported(rest, script.setup)):
            (later_exports if script.sessions else script.env).update(exported)
        elif _PREPARES.match(" ".join(call.words)) and not script.sessions and not _runs_pytest(piece):
            if script.setup and folders[-1] != script.workdir:
                return None
            script.workdir = folders[-1]
            script.setup.append(_text(piece))
        else:
            return None
    if script.sessions and not script.setup:
        script.workdir = script.sessions[0].workdir
    return script if script.sessions else None


def _needs_the_shell(words: Sequence[str]) -> bool:
    """Globs are expanded in `tests`, and not in `args`."""
    values = [a.words[1] for a in read_arguments(words) if len(a.words) > 1 and (not a.sure or a.option == "--ignore")]
    return any("*" in value for value in values)


def _runs_pytest(piece: Sequence[Call]) -> bool:
    return any("pytest" in call.words for call in piece[1:])


def _exported(words: Sequence[str], setup: Sequence[str]) -> dict[str, str] | None:
    """None where `env`, which is set before setup runs, would change the meaning."""
    pairs = [assignment(word) for word in words]
    if not all(pair and not any(pair[0] in command for command in setup) for pair in pairs):
        return None
    return dict(pair for pair in pairs if pair)


def _session(words: Sequence[str], env: dict[str, str], folder: str, workspace: str | None) -> PytestCall:
    tests: list[str] = []
    args: list[str] = []
    for argument in read_arguments(words):
        if argument.option is None:
            path, separator, rest = argument.words[0].partition("::")
            tests.append((path if "--pyargs" in words else in_project(path, folder, workspace)) + separator + rest)
        elif not _VERBOSITY.fullmatch(argument.option):
            args += argument.words
    # With no path pytest goes by its `testpaths`, but a group must name something.
    return PytestCall(tests, args if tests or args else ["--no-header"], env, folder)


def _cut(calls: Sequence[Call], at: Sequence[str]) -> list[list[Call]]:
    pieces: list[list[Call]] = [[]]
    for call in calls:
        pieces[-1].append(call)
        if call.then in at:
            pieces.append([])
    return [piece for piece in pieces if any(call.text for call in piece)]


def _text(piece: Sequence[Call]) -> str:
    *first, last = piece
    words = [word for call in first for word in (call.text, call.then)] + [last.text]
    return " ".join(filter(None, [*words, "&" * (last.then == "&")]))
