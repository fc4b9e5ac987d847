"""An image's ENTRYPOINT: which part of it activates an environment, and the command that runs in that environment.

It is read and never tried, since trying one that is an application would start that application.
"""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

USER_LABEL = "gpumatrix.user"  # that of the base, since our own layers change to root
LONGEST_SCRIPT = 1 << 16
Read = Callable[[Sequence[str]], str]  # the text of the first of these paths that is a file in the image, or ""

_INITS = ("tini", "tini-static", "dumb-init", "catatonit")
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_CONDAS = ("conda", "mamba", "micromamba")
_PROJECT_TOOLS = ("pixi", "poetry", "uv")
_RUN_OPTIONS = (  # those of their `run` that take a value
    *("-e", "-n", "-p", "-r", "--name", "--prefix", "--root-prefix", "--cwd", "--environment", "--manifest-path"),
    *("--project", "--directory", "--python", "--extra", "--group", "--with"),
)
_ARGUMENTS = re.compile(r"\$[@*]|\$\{[@*](:?-.*)?\}")
_BEFORE_A_COMMAND = ("then", "else", "do", "{", "exec", "eval", "$0")
_DEEPEST = 4  # of scripts that call scripts
_SECONDS = 150  # before the host gives up on a silent container
_OWN_PYTHON = "/usr/local/lib/gpumatrix/bin"  # see docker/Dockerfile
_OURS = ("HOME", "XDG_CACHE_HOME", "USER", "LOGNAME", "PWD", "OLDPWD", "SHLVL")
ENTRYPOINT_FIX = "The image's ENTRYPOINT failed. Mend it, or set `image.entrypoint: false`."
_FAILED = f"{{}} did not start its command. If it needs root, set `user: root`.\n{ENTRYPOINT_FIX}"


class Activation(Struct, frozen=True):
    """A program that sets up an environment, and then runs its further arguments."""

    words: tuple[str, ...] = ()  # empty where the image has none
    workdir: str = "/"
    user: str = "0"  # the image's own, in whose home `conda init` has left its lines
    home: str = ""  # where the image sets HOME

    def around(self, command: Sequence[str], kept: Iterable[str] = (), libraries: Sequence[str] = ()) -> list[str]:
        """Only its variables are taken, so it can touch neither the command's streams nor its user or folder.

        It cannot change the variables in `kept`, or take the folders in `libraries` off the library path.
        """
        if not self.words:
            return list(command)
        names = sorted({*_OURS, *filter(str.isidentifier, kept)})
        wrapper = shlex.join(self.words)
        home = shlex.quote(self.home) if self.home else f"$(getent passwd {shlex.quote(self.user)} | cut -d: -f6)"
        lines = [
            '_gm=$(mktemp -d /tmp/gpumatrix-XXXXXX) && chmod 777 "$_gm" || exit',  # it may turn into another user
            f"""echo 'unset {" ".join(names)}; export -p > "$0d"' > "$_gm/save\"""",
            f'(cd {shlex.quote(self.workdir)}; export XDG_CACHE_HOME="${{XDG_CACHE_HOME:-$HOME/.cache}}"',
            f'_gm_home={home}; [ ! -x "$_gm_home" ] || HOME=$_gm_home',
            f"exec $(command -v timeout && echo {_SECONDS}) {wrapper} "
            '/bin/sh "$_gm/save") < /dev/null > "$_gm/log" 2>&1',
            'if [ ! -s "$_gm/saved" ]; then tail -n 20 "$_gm/log" >&2',
            f"printf '\\n%s\\n' {shlex.quote(_FAILED.format(wrapper))} >&2; exit 126; fi",
            '_gm=$(cat "$_gm/saved"; rm -r "$_gm")',
            rf"unset $(env | sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p' | grep -vxE '{'|'.join(names)}')",
            'eval "$_gm"',
            f"[ ! -d {_OWN_PYTHON} ] || PATH={_OWN_PYTHON}:$PATH",
            *(
                f'case ":$LD_LIBRARY_PATH:" in *:{folder}:*) ;; '
                f'*) export LD_LIBRARY_PATH={folder}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}" ;; esac'
                for folder in map(shlex.quote, reversed(libraries))
            ),
            'exec "$@"',
        ]
        return ["/bin/sh", "-c", "\n".join(lines), "gpumatrix", *command]


def find_activation(config: Mapping[str, Any], read: Read, wanted: bool | None) -> Activation:
    """From an image's OCI configuration. `wanted` is the matrix's `image.entrypoint`."""
    words, workdir = list(config.get("Entrypoint") or ()), config.get("WorkingDir") or "/"
    env = dict(line.partition("=")[::2] for line in config.get("Env") or ())

    def script(name: str) -> str:
        folders = [] if "/" in name else env.get("PATH", "/usr/local/bin:/usr/bin:/bin").split(":")
        return read([posixpath.join(workdir, folder, name) for folder in ("", *folders)])

    wrapper = _split(words, script, _DEEPEST)[0] if wanted is None else words * wanted
    user = (config.get("Labels") or {}).get(USER_LABEL) or (config.get("User") or "0").partition(":")[0]
    return Activation(tuple(wrapper), workdir, user, env.get("HOME", ""))


def _split(words: list[str], script: Callable[[str], str], depth: int) -> tuple[list[str], list[str]]:
    """Into the wrappers at the start of a command, and the application that they run."""
    if not words or not depth:
        return [], words
    program = posixpath.basename(words[0]).removesuffix("_EXE").lstrip("$").lower()  # as in "$MAMBA_EXE"
    if program in _INITS:
        return _split(_after_options(words[1:]), script, depth)
    if program == "env":
        rest = _after_options(words[1:], ["-u"])
    elif program in (*_CONDAS, *_PROJECT_TOOLS) and words[1:2] == ["run"]:
        rest = _after_options(words[2:], _RUN_OPTIONS)
        if rest and program in _PROJECT_TOOLS:  # they install what the application lacks
            return [], words
    elif program in _SHELLS:
        rest = _after_options(words[1:], ["-o", "-eo", "-euo"])
        letters = "".join(word for word in words[1 : len(words) - len(rest)] if re.fullmatch(r"-\w+|--login", word))
        if not rest:
            return [words[0], "-lc", 'exec "$@"', "sh"] if "l" in letters else [], []
        text = rest[0] if "c" in letters else script(rest[0])
        if not _runs_its_arguments(text, rest[1:], script, depth):
            return [], words
        if "c" in letters and len(rest) == 1 and "$0" not in text:
            return [*words, "sh"], []  # the next word is the script's $0
        rest = rest[1 + ("c" in letters and "$0" not in text) :]
    else:
        text, rest = script(words[0]), words[1:]
        if not (re.match(r"#!.*sh\b", text) and _runs_its_arguments(text, rest, script, depth)):
            return [], words
    inner, application = _split(rest, script, depth)
    return [*words[: len(words) - len(rest)], *inner], application


def _after_options(words: list[str], with_value: Sequence[str] = ()) -> list[str]:
    while words and re.match(r"-|\w+=", words[0]):
        words = words[2 if words[0] in with_value else 1 :]
    return words


def _runs_its_arguments(text: str, given: Sequence[str], script: Callable[[str], str], depth: int) -> bool:
    """Whether a shell script ends in `exec "$@"` or the like, and not in `exec python main.py "$@"`."""
    if re.search(r"(?m)^set -- ", text) or (given and re.search(r"\bshift\b", text)):
        return False
    commands = [words for words in _commands(text) if words not in (["fi"], ["esac"])]
    for words in commands:
        # Elsewhere and without `exec`, it is likely to be a function's own arguments.
        if _ARGUMENTS.fullmatch(words[-1]) and ("exec" in words or words is commands[-1]):
            before = [word for word in words[:-1] if word not in _BEFORE_A_COMMAND]
            if not _split(before, script, depth - 1)[1]:
                return True
    return False


def _commands(text: str) -> Iterator[list[str]]:
    """Roughly: the words of each simple command, without its redirections."""
    for line in text.replace("\\\n", " ").splitlines():
        for part in re.split(r";|&&|\|\||^\s*\S+\)", re.sub(r"\s\d?>.*|(^|\s)#.*", "", line)):
            if words := [re.sub(r"""["']|(?<=\$)\{(\w+)\}""", r"\1", word) for word in part.split()]:
                yield words
