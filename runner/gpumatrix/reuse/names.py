"""Follows the edits to Python files from name to name, to the functions and modules that they may have changed.

A statement that uses a changed name changes the names that it binds. A function's body does so only where a compiler
may read it. Any other function concerns just the tests in which it ran, which their traces tell.
"""

from __future__ import annotations

import difflib
import functools
import posixpath
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec import Struct

from gpumatrix.reuse.modules import EVERY_MODULE, WHOLE, Modules, Name, module_of, packages_of
from gpumatrix.reuse.outline import ANNOTATIONS, DOCSTRINGS, Class, Effect, Outline, Statement

_NOTHING = Outline("")
# What a star import does for pytest and for reflection, which take its names without naming them.
_TAKES_ALL = Statement("", 0, frozenset([WHOLE]), frozenset(), Effect.NONE)


class Code(Struct, frozen=True):
    """The Python files that a run loaded, then and now. All are by path."""

    before: Mapping[str, Outline]
    now: Mapping[str, Outline]  # only those that have changed or come; an empty outline for one that has gone
    outline_now: Callable[[str], Outline | None]  # of any file
    files: Collection[str]  # all of the checkout's, then or now
    seen: Mapping[str, str]  # paths by module name
    is_test_file: Callable[[str], bool]
    plugins: Collection[str]  # pytest finds whatever they hold, by no name
    loaded_early: Collection[str]  # as the tests were collected
    read: Mapping[str, Collection[str]]  # the functions that something has looked inside
    ran_early: Mapping[str, Collection[str]]  # those that ran as the tests were collected
    is_blind: bool  # nothing tells which functions ran


class Impact:
    """Each value is the edit that is to blame, in words."""

    def __init__(self, code: Code, changed_files: Mapping[str, str]) -> None:
        self._code = code
        self.modules = Modules(code.before, code.files, code.seen)
        self.functions: dict[str, dict[str, str]] = defaultdict(dict)  # that may now do something else, by path
        self.names: dict[Name, str] = {}
        self.tops: dict[str, str] = {}  # the files in which any name may have another value
        self.effects: dict[str, str] = {}  # those whose import may now do something else to the process
        self._waiting: list[Name] = []
        self._users: dict[Name, list[tuple[str, Statement | str | None]]] | None = None
        for path, why in changed_files.items():
            self._mark((EVERY_MODULE, posixpath.basename(path)), why)
        self._edited = {path: list(_edits(code.before.get(path, _NOTHING), now)) for path, now in code.now.items()}
        for path, outline in code.now.items():
            self._compare(path, code.before.get(path, _NOTHING), outline)
        while self._waiting:
            name = self._waiting.pop()
            for path, user in self._users_of(name):
                if user is None:
                    self._mark((EVERY_MODULE, ANNOTATIONS), self.names[name])
                elif isinstance(user, str):
                    self._function_changed(path, user, self.names[name])
                else:
                    self._statement_changed(path, user, self.names[name])
                    if path in code.plugins and code.is_test_file(f"{name[0]}.py"):  # it may be a fixture
                        self.effects.setdefault(path, self.names[name])

    def _compare(self, path: str, before: Outline, now: Outline) -> None:
        for name, function in before.functions.items():
            if name not in now.functions or now.functions[name].text != function.text:
                self._function_changed(path, name, f"{name} in {path} changed")
            # Only a method's, since any other is part of its statement and so is followed by name.
            if name != function.owner and now.functions.get(name, function).docstring != function.docstring:
                self._mark((EVERY_MODULE, DOCSTRINGS), f"{name} in {path} changed")
        in_both = {each.text for each in before.statements} & {each.text for each in now.statements}
        acts = any(each.effect is Effect.CERTAIN for each in now.statements)
        for statement in self._edited[path]:
            names = ", ".join(sorted(statement.binds)[:3])
            why = f"{names or f'line {statement.line}'} in {path} changed"
            self._statement_changed(path, statement, why)
            loaded: set[str] = set()
            may_have_passed_an_effect = acts and statement.text in in_both
            is_seen = may_have_passed_an_effect or self._is_seen_by_pytest(path, statement)
            if is_seen or self._import_matters(path, statement, loaded):
                self.effects.setdefault(path, why)
            for file in loaded:  # a module is an attribute of its package only once something has imported it
                self._mark(posixpath.split(module_of(file)), why)

    def _function_changed(self, path: str, name: str, why: str) -> None:
        if name in self.functions[path]:
            return
        self.functions[path][name] = why
        code, function = self._code, self._code.before[path].functions[name]
        is_test_file, read = code.is_test_file(path), code.read.get(path, ())
        is_hook = name.startswith("pytest_")
        if not is_test_file and (code.is_blind or name in read) and (function.is_registered or is_hook):
            self.effects.setdefault(path, why)
        # A compiler that has read one function may follow it to the others, and its cache hides that.
        if code.is_blind or read or function.is_wrapped or (is_test_file and name in code.ran_early.get(path, ())):
            self._name_changed(path, function.owner, why)

    def _statement_changed(self, path: str, statement: Statement, why: str) -> None:
        self.tops.setdefault(path, why)
        if statement.effect > (Effect.UNKNOWN_CALL if self._code.is_test_file(path) else Effect.NONE):
            self.effects.setdefault(path, why)
        for name in statement.binds:
            self._name_changed(path, name, why)

    def _name_changed(self, path: str, name: str, why: str) -> None:
        self.tops.setdefault(path, why)
        module = module_of(path)
        if (module, name) not in self.names:
            for each in ((module, name), *((package, WHOLE) for package in packages_of(module))):
                self._mark(each, why)
            if self._is_registered_class(path, name):
                self.effects.setdefault(path, why)

    def _mark(self, name: Name, why: str) -> None:
        if name not in self.names:
            self.names[name] = why
            self._waiting.append(name)

    def _users_of(self, name: Name) -> list[tuple[str, Statement | str | None]]:
        """Statements, functions by name, and None for annotations. This reads every file, which most edits need not."""
        if self._users is None:
            self._users = defaultdict(list)
            for path, outline in self._code.before.items():
                users: list[tuple[Statement | str | None, Collection[tuple[str, ...]]]]
                users = [(statement, statement.uses) for statement in outline.statements]
                users.append((None, {chain for each in outline.functions.values() for chain in each.annotations}))
                for star in outline.aliases.get("*", ()):
                    for module in self.modules.imported_by(path, star):
                        self._users[module, WHOLE].append((path, _TAKES_ALL))
                for user, uses in (*users, *((name, each.uses) for name, each in outline.functions.items())):
                    for used in self.modules.used(path, uses):
                        self._users[used].append((path, user))
        return self._users.get(name, [])

    # What reaches other code by no name

    def _is_seen_by_pytest(self, path: str, statement: Statement) -> bool:
        is_hook = any(name.startswith("pytest_") for name in statement.binds) and not self._code.is_test_file(path)
        return is_hook or "pytest_plugins" in statement.binds or path in self._code.plugins

    def _is_registered_class(self, path: str, name: str) -> bool:
        outlines = (self._code.before.get(path, _NOTHING), self._code.now.get(path, _NOTHING))
        return self._any_registers([each for outline in outlines for each in outline.classes if each.name == name])

    def _any_registers(self, own: list[Class]) -> bool:
        bases, code = {base for each in own for base in each.bases}, self._code
        outlines = (*code.before.values(), *code.now.values()) if bases else ()
        classes = [*own, *(each for outline in outlines for each in outline.classes)] if bases else []
        while more := {base for each in classes if each.name in bases for base in each.bases} - bases:
            bases |= more
        return any(each.registers and (each.name in bases or each in own) for each in classes)

    def _import_matters(self, path: str, statement: Statement, visited: set[str]) -> bool:
        """Whether it alone loads something that may act on the process."""
        if statement.imports is None:
            return False
        for loaded in set(self._loaded_by(path, statement)) - visited - self._loaded_anyway:
            visited.add(loaded)
            outline = self._code.outline_now(loaded) if loaded.endswith(".py") else None
            if outline is None or self._any_registers(outline.classes):
                return True
            if any(each.effect or self._import_matters(loaded, each, visited) for each in outline.statements):
                return True
        return False

    def _loaded_by(self, path: str, statement: Statement) -> Iterator[str]:
        """The project's files, or the names of an installed package and of a module that `import a.b` adds to it."""
        if imported := statement.imports:
            files = self.modules.loaded_by(path, imported)
            yield from files
            if not (files or imported.level or imported.module[0] in sys.stdlib_module_names):
                yield imported.module[0]
            if not (files or imported.level or imported.name) and len(imported.module) > 1:
                yield ".".join(imported.module)

    @functools.cached_property
    def _loaded_anyway(self) -> set[str]:
        """What collection still comes to, from the tests and conftests, by imports that no edit has touched."""
        code = self._code
        starts = [path for path in code.loaded_early if code.is_test_file(path) or path in code.plugins]
        waiting, found = list(starts), {"pytest", *starts}
        while waiting:
            path = waiting.pop()
            edited = {each.text for each in self._edited.get(path, ())}
            for statement in code.before[path].statements:
                if not (statement.is_conditional or statement.text in edited):
                    for loaded in set(self._loaded_by(path, statement)) - found:
                        if loaded in code.loaded_early:
                            waiting.append(loaded)
                        if loaded in code.loaded_early or loaded not in code.files:
                            found.add(loaded)
        return found


def _edits(before: Outline, now: Outline) -> Iterator[Statement]:
    """Those that have come, gone or moved."""
    old, new = ([statement.text for statement in each.statements] for each in (before, now))
    for kind, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        if kind != "equal":
            yield from (*now.statements[new_start:new_end], *before.statements[start:end])
