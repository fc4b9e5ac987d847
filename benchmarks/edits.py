"""Seeded edits to a project's files, each meant to break something. reuse.py tries them."""

from __future__ import annotations

import ast
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Change = tuple[ast.stmt | ast.expr, str]  # a piece of the file, and what takes its place
_WAYS_TO_RUN = (  # a statement, in a conftest
    "{}",
    "def spoil(): {}\nSPOILED = spoil()",
    "import pytest\n@pytest.fixture(autouse=True)\ndef spoil(): {}",
    "import pytest\n@pytest.fixture(autouse=True, scope='session')\ndef spoil(): {}",
    "def pytest_runtest_setup(item): {}",
    "def pytest_generate_tests(metafunc): {}",
)


@dataclass(frozen=True)
class Edit:
    kind: str
    file: str
    line: int
    content: bytes


def edits(root: Path, sources: Sequence[str], helpers: Sequence[str], data: Sequence[str], seed: int) -> Iterator[Edit]:
    """Each kind in turn, so that the rare ones get their share.

    `helpers` are what only tests import, and the conftests, which need not exist yet.
    """
    chance = random.Random(seed)
    kinds: dict[str, tuple[Sequence[str], Callable[[ast.Module], Iterator[_Change]]]] = {
        "body": (sources, _bodies),
        "constant": (sources, _constants),
        "decorator": (sources, _decorators),
        "override": (sources, _overrides),
        "import": (sources, _imports),
        "kernel": (sources, _kernels),
        "helper": (helpers, lambda tree: chain(_bodies(tree), _constants(tree), _decorators(tree))),
    }
    texts = {file: (root / file).read_bytes() if (root / file).exists() else b"" for file in (*sources, *helpers)}
    trees = {file: ast.parse(text) for file, text in texts.items()}
    pools: dict[str, list[tuple[str, _Change | str]]]
    pools = {kind: [(f, change) for f in files for change in find(trees[f])] for kind, (files, find) in kinds.items()}
    additions = list(_for_a_conftest({_module(root, file): trees[file] for file in sources}, chance))
    pools["conftest"] = [(file, text) for file in helpers if file.endswith("conftest.py") for text in additions]
    tables = {file: (root / file).read_bytes() for file in data}  # now, since the checkout is about to be edited
    for pool in pools.values():
        chance.shuffle(pool)
    while any(pools.values()):
        for kind, pool in pools.items():
            for _ in range(min(len(pool), 2 if kind == "body" else 1)):
                file, change = pool.pop()
                if isinstance(change, str):
                    yield Edit(kind, file, texts[file].count(b"\n") + 2, texts[file] + f"\n{change}\n".encode())
                else:
                    yield Edit(kind, file, change[0].lineno, _replaced(texts[file], *change))
        if data:
            content = tables[file := chance.choice(data)]
            if words := list(re.finditer(rb"[a-z]{3,}", content)):
                word = chance.choice(words)
                edited = content[: word.start()] + b"zzz" + content[word.end() :]
                yield Edit("data", file, content.count(b"\n", 0, word.start()) + 1, edited)


def _replaced(source: bytes, node: ast.stmt | ast.expr, text: str) -> bytes:
    lines = source.splitlines(keepends=True)
    start = len(b"".join(lines[: node.lineno - 1])) + node.col_offset
    end = len(b"".join(lines[: (node.end_lineno or 0) - 1])) + (node.end_col_offset or 0)
    return source[:start] + text.replace("\n", "\n" + " " * node.col_offset).encode() + source[end:]


def _is_kernel(function: _Function) -> bool:
    return any("jit" in ast.unparse(decorator) for decorator in function.decorator_list)


def _functions(tree: ast.AST) -> Iterator[_Function]:
    return (node for node in ast.walk(tree) if isinstance(node, _Function))


def _bodies(tree: ast.Module) -> Iterator[_Change]:
    for node in (node for each in _functions(tree) if not _is_kernel(each) for node in ast.walk(each)):
        if isinstance(node, ast.If):
            yield node.test, f"(not ({ast.unparse(node.test)}))"
        elif isinstance(node, ast.Return) and node.value:
            yield node, "return None"


def _kernels(tree: ast.Module) -> Iterator[_Change]:
    for node in (node for each in _functions(tree) if _is_kernel(each) for node in ast.walk(each)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".store") and len(node.args) > 1:
            yield node.args[1], f"(({ast.unparse(node.args[1])}) + 1)"
        elif isinstance(node, ast.Return) and node.value and not isinstance(node.value, ast.Tuple):
            yield node.value, f"(({ast.unparse(node.value)}) + 1)"


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    children = (
        [*node.args.defaults, *node.decorator_list] if isinstance(node, _Function) else ast.iter_child_nodes(node)
    )
    for child in children:
        is_main = isinstance(child, ast.If) and "__main__" in ast.unparse(child.test)
        if not (is_main or isinstance(child, ast.Expr | ast.JoinedStr)):
            yield from _outside_functions(child)


def _constants(tree: ast.Module) -> Iterator[_Change]:
    # A few of each file, or its tables would be all that is tried.
    found = [node for node in _outside_functions(tree) if isinstance(node, ast.Constant)]
    for node in found[:: len(found) // 12 + 1]:
        if isinstance(node.value, bool):
            yield node, repr(not node.value)
        elif isinstance(node.value, int | float):
            yield node, repr(node.value + 1)
        elif isinstance(node.value, str):
            yield node, repr(f"x{node.value}")


def _decorators(tree: ast.Module) -> Iterator[_Change]:
    for node in ast.walk(tree):
        for decorator in node.decorator_list if isinstance(node, _Function | ast.ClassDef) else ():
            if "overload" not in ast.unparse(decorator):
                yield decorator, "(lambda same: same)"


def _overrides(tree: ast.Module) -> Iterator[_Change]:
    """A method that nothing names, or a name that hides a builtin."""
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and not getattr(last := node.body[-1], "decorator_list", ()):
            for method in ("__bool__(self): return False", "__setattr__(self, name, value): pass"):
                if last.lineno > node.lineno:
                    yield last, f"{ast.unparse(last)}\ndef {method}"
    if tree.body and not getattr(last := tree.body[-1], "decorator_list", ()):
        for name in sorted({"len", "isinstance"} & {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}):
            yield last, f"{ast.unparse(last)}\ndef {name}(*_): return 0"


def _imports(tree: ast.Module) -> Iterator[_Change]:
    return ((node, "pass") for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom))


def _module(root: Path, file: str) -> str:
    top = next(folder for folder in (root / file).parents if not (folder / "__init__.py").exists())
    return ".".join((root / file).relative_to(top).with_suffix("").parts).removesuffix(".__init__")


def _for_a_conftest(modules: Mapping[str, ast.Module], chance: random.Random) -> Iterator[str]:
    """What a conftest can do to tests that never name it. Each breaks only those that use one function or fixture."""
    for fixture in ("capsys", "monkeypatch", "tmp_path", "file_regression", "data_regression"):
        yield f"import pytest\n@pytest.fixture\ndef {fixture}(): return None"
    functions = [(name, f.name) for name, tree in modules.items() for f in tree.body if type(f) is ast.FunctionDef]
    for module, name in chance.sample(functions, min(len(functions), 60)):
        spoil = f"__import__('importlib').import_module({module!r}).{name}.__code__ = (lambda *_, **__: None).__code__"
        yield chance.choice(_WAYS_TO_RUN).format(spoil)
