"""Cuts a Python file into its functions' bodies and the statements around them, and says which names each one uses."""

from __future__ import annotations

import ast
import builtins
import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

Chain = tuple[str, ...]  # a name, and the attributes that follow it; an empty one for a name that is only imported
# Each starts a chain. The last two are followed by a string, which may name a file or a module, or which surely does.
ANYTHING, OWN_MODULE, TEXT, MODULE = "<anything>", "<own module>", "<text>", "<module>"
DOCSTRINGS, ANNOTATIONS = "<docstrings>", "<annotations>"  # as chains: those of any function

_Definition = ast.FunctionDef | ast.AsyncFunctionDef
# As decorators, these leave a function to the interpreter.
_TRANSPARENT = re.compile(
    r"property|staticmethod|classmethod|.*\.(setter|getter|deleter)|pytest\.mark\..*"
    r"|(abc|contextlib|dataclasses|functools|typing|typing_extensions)\.\w+"
)
# Calls of these change nothing beyond what they return.
_HARMLESS = re.compile(
    rf"{_TRANSPARENT.pattern}|logging\.getLogger|os\.(path\.\w+|getenv|environ\.get)|pytest\.(param|importorskip|skip)"
    r"|(collections|datetime|decimal|enum|fractions|itertools|math|operator|pathlib|platform|re|textwrap)\..*"
    r"|(.*\.)?(n?jit|prim_func|constexpr|triton\.(autotune|heuristics|Config)|(cute|warp)\.(kernel|func))"
    r"|torch\.(no_grad|inference_mode|compile|device|[fi]info|amp\.custom_[bf]wd|cuda\.(is_available|device_count))"
)
_HARMLESS_BUILTINS = set(dir(builtins)) - {"setattr", "delattr", "exec", "eval", "open", "print", "__import__", "next"}
_REGISTERS = re.compile(r"register|custom_op|triton_op|impl\b")
_SEES_ANYTHING = {"eval", "exec", "__import__", "getmodule", "__globals__", "f_globals", "__subclasses__"}
_READERS = {
    DOCSTRINGS: {"__doc__", "getdoc"},
    ANNOTATIONS: {"__annotations__", "annotation", "get_annotations", "get_type_hints", "signature", "getfullargspec"},
}
_INNER = ".<inner>"  # after a function's name: those within it that read annotations
_SEES_ITS_SCOPE = {("locals",), ("vars",), ("dir",)}
_NAME_IN_TEXT = re.compile(r"[\w.:-]*\w[.:]\w+")


class Effect(IntEnum):
    """What running a statement may do beyond binding its names."""

    NONE = 0
    UNKNOWN_CALL = 1
    CERTAIN = 2


class Import(NamedTuple):
    level: int  # the dots of a relative one
    module: Chain
    name: str | None = None  # what is taken from the module


@dataclass(frozen=True)
class Statement:
    """One at the top of the file or of a class, without the body of any function."""

    text: str  # its syntax tree, and the conditions above it
    line: int
    binds: frozenset[str]  # at the top of the file; for a class's member, the class
    uses: frozenset[Chain]
    effect: Effect
    imports: Import | None = None
    is_conditional: bool = False  # an import that may not have been tried


@dataclass
class Function:
    """With those within it, and with others of its name."""

    owner: str  # its name at the top of the file, or its class's
    text: str = ""
    lines: list[range] = field(default_factory=list)
    uses: set[Chain] = field(default_factory=set)
    docstring: str = ""
    annotations: set[Chain] = field(default_factory=set)
    is_wrapped: bool = False  # it is given to something that may not simply call it
    is_registered: bool = False  # and that may keep it where no name leads


class Class(NamedTuple):
    name: str
    bases: tuple[str, ...]
    registers: bool  # it may keep a list of its subclasses


class Outline:
    def __init__(self, source: str) -> None:
        """Raises SyntaxError."""
        self.statements: list[Statement] = []
        self.functions: dict[str, Function] = {}  # by name, after its class's
        self.classes: list[Class] = []
        self.aliases: dict[str, set[Import]] = defaultdict(set)  # wherever in the file; "*" has the star imports
        self._handed_over: set[str] = set()
        self._branches = 0  # around the block that is being added
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(source.encode("utf-8", "surrogateescape"))
            for node in ast.walk(tree):
                for name, imported, _ in _imports(node):
                    self.aliases[name].add(imported)
            self._add_block(tree.body, (), ())
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error)) from None
        for name, function in self.functions.items():
            function.is_wrapped |= name in self._handed_over
            function.uses |= function.annotations if function.is_wrapped else set()
            if function.is_wrapped and name + _INNER in self.functions:  # a compiler may hide that it ran
                function.uses.add((ANNOTATIONS,))

    def functions_at(self, lines: Iterable[int]) -> set[str]:
        spans = [(name, span) for name, function in self.functions.items() for span in function.lines]
        return {name for line in lines for name, span in spans if line in span}

    def _add_block(self, block: Sequence[ast.stmt], classes: Chain, conditions: tuple[ast.AST, ...]) -> None:
        for node in block:
            if isinstance(node, ast.If):
                bound, effect = _bound_by(node.test), self._effect_of_calls([node.test])
                if bound or effect:
                    self._add(node.test, classes, conditions, bound, _uses([node.test]), effect)
                # A file that runs as a script counts whole.
                if not re.fullmatch(r"(\w+\.)?TYPE_CHECKING|__name__ == '__main__'", ast.unparse(node.test)):
                    self._add_branch(node.body, classes, (*conditions, node.test))
                self._add_branch(node.orelse, classes, (*conditions, ast.UnaryOp(ast.Not(), node.test)))
            elif isinstance(node, ast.Try):
                # What they bind depends on all that was tried, as does the rest of that if an error can be passed over.
                goes_on = not all(isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
                self._add_block(node.body, classes, (*conditions, *(node.body if goes_on else [ast.Pass()])))
                for handler in node.handlers:
                    self._add_branch(handler.body, classes, (*conditions, *node.body, handler.type or ast.Pass()))
                self._add_branch([*node.orelse, *node.finalbody], classes, (*conditions, *node.body))
            elif isinstance(node, _Definition):
                self._add_function(node, classes, conditions)
            elif isinstance(node, ast.ClassDef):
                self._add_class(node, classes, conditions)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for name, _, imported in _imports(node):
                    text = f"{[*map(ast.dump, conditions)]} {classes} {name} {imported}"
                    uses = frozenset({*_uses(conditions), (name, "")})
                    binds = frozenset(classes[:1] or [name])
                    effect = Effect.CERTAIN if name == "*" else Effect.NONE  # its names are unknown
                    uses -= {("*", "")}
                    self.statements.append(
                        Statement(text, node.lineno, binds, uses, effect, imported, self._branches > 0)
                    )
            else:
                self._add(node, classes, conditions, _bound_by(node), _uses([node]), self._effect_of(node))

    def _add_branch(self, block: Sequence[ast.stmt], classes: Chain, conditions: tuple[ast.AST, ...]) -> None:
        self._branches += 1
        self._add_block(block, classes, conditions)
        self._branches -= 1

    def _add(
        self,
        node: ast.stmt | ast.expr,
        classes: Chain,
        conditions: tuple[ast.AST, ...],
        binds: Iterable[str],
        uses: set[Chain],
        effect: Effect,
    ) -> None:
        text = f"{[*map(ast.dump, conditions)]} {classes} {ast.dump(node)}"
        uses |= _uses(conditions) | (set() if uses.isdisjoint(_SEES_ITS_SCOPE) else {(OWN_MODULE,)})
        self.statements.append(Statement(text, node.lineno, frozenset(classes[:1] or binds), frozenset(uses), effect))

    def _add_function(self, node: _Definition, classes: Chain, conditions: tuple[ast.AST, ...]) -> None:
        name = ".".join((*classes, node.name))
        function = self.functions.setdefault(name, Function(name.partition(".")[0]))
        function.text += ast.dump(node)
        first = min(each.lineno for each in (node, *node.decorator_list))
        function.lines.append(range(first, (node.end_lineno or first) + 1))
        defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        uses, inner = _uses([*node.body, *node.decorator_list, *defaults]), list(_inner_readers(node))
        reads_itself = (ANNOTATIONS,) in _uses([*node.body, *node.decorator_list, *defaults], inner) if inner else True
        function.uses |= uses if reads_itself else uses - {(ANNOTATIONS,)}
        function.docstring += ast.get_docstring(node, clean=False) or ""
        function.annotations |= _uses([node.args, *filter(None, [node.returns])])
        effect = self._effect_of_decorators(node)
        function.is_wrapped |= not all(_TRANSPARENT.fullmatch(self._callee(each)) for each in node.decorator_list)
        function.is_registered |= effect is not Effect.NONE
        for each in inner:
            reader = self.functions.setdefault(name + _INNER, Function(function.owner, uses={(ANNOTATIONS,)}))
            reader.lines.append(range(each.lineno, (each.end_lineno or each.lineno) + 1))
        header = copy.copy(node)
        # A method's docstring would otherwise concern all who use the class.
        header.body = node.body[:1] if ast.get_docstring(node) and (not classes or function.is_wrapped) else []
        uses = _uses([header] if function.is_wrapped else [*node.decorator_list, *defaults])
        self._add(header, classes, conditions, [node.name], uses, max(effect, self._effect_of_calls(defaults)))

    def _add_class(self, node: ast.ClassDef, classes: Chain, conditions: tuple[ast.AST, ...]) -> None:
        header = copy.copy(node)
        header.body = []
        effect = max(self._effect_of_decorators(node), self._effect_of_calls(node.bases))
        # Whoever was given the class sees its members too.
        own = {(classes[:1] or (node.name,))} if effect else set()
        self._add(header, classes, conditions, [node.name], _uses([header]) | own, effect)
        has_hook = any(isinstance(each, _Definition) and each.name == "__init_subclass__" for each in node.body)
        has_metaclass = any(not self._callee(keyword.value).endswith("ABCMeta") for keyword in node.keywords)
        bases = tuple(self._callee(base).rpartition(".")[2] for base in node.bases)
        self.classes.append(Class(node.name, bases, has_hook or has_metaclass))
        self._add_block(node.body, (*classes, node.name), conditions)

    def _effect_of(self, node: ast.stmt) -> Effect:
        effect = self._effect_of_calls([node])
        if isinstance(node, ast.Expr):
            # A call whose value is dropped is there for what it does.
            acts = isinstance(node.value, ast.Call) and not self._callee(node.value).startswith("pytest.")
            return Effect.CERTAIN if effect or acts else Effect.NONE
        stores = (each for each in ast.walk(node) if isinstance(each, ast.Attribute | ast.Subscript))
        is_binding = type(node).__name__ in ("Assign", "AnnAssign", "TypeAlias", "Pass")
        return effect if is_binding and all(isinstance(each.ctx, ast.Load) for each in stores) else Effect.CERTAIN

    def _effect_of_decorators(self, node: _Definition | ast.ClassDef) -> Effect:
        unknown = [name for name in map(self._callee, node.decorator_list) if not _is_harmless(name)]
        if any(map(_REGISTERS.search, unknown)):
            return Effect.CERTAIN
        return Effect.UNKNOWN_CALL if unknown else self._effect_of_calls(node.decorator_list)

    def _effect_of_calls(self, nodes: Iterable[ast.AST]) -> Effect:
        effect = Effect.NONE
        for call in (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)):
            name = self._callee(call)
            if not _TRANSPARENT.fullmatch(name):
                given = (*call.args, *(keyword.value for keyword in call.keywords))
                self._handed_over |= {ast.unparse(each) for each in given if isinstance(each, ast.Name | ast.Attribute)}
            if not _is_harmless(name):
                effect = max(effect, Effect.CERTAIN if _REGISTERS.search(name) else Effect.UNKNOWN_CALL)
        return effect

    def _callee(self, node: ast.expr) -> str:
        """Its dotted name, from the package that it was imported from. That of a literal's method starts with str."""
        if isinstance(node, ast.Call):
            return self._callee(node.func)
        if isinstance(node, ast.Attribute):
            return f"{self._callee(node.value)}.{node.attr}"
        if isinstance(node, ast.Subscript):
            return self._callee(node.value)
        if not isinstance(node, ast.Name):
            return "str" if isinstance(node, ast.Constant | ast.JoinedStr | ast.Dict | ast.List | ast.Set) else "?"
        if not (imports := self.aliases.get(node.id)):
            return node.id
        level, module, name = min(imports, key=repr)
        return "." * level + ".".join((*module, *filter(None, [name])))


def _is_harmless(callee: str) -> bool:
    return callee.partition(".")[0] in _HARMLESS_BUILTINS or bool(_HARMLESS.fullmatch(callee))


def _imports(node: ast.AST) -> Iterator[tuple[str, Import, Import]]:
    """Each name that it binds, what that stands for, and what is imported. Those differ for `import a.b`."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            module = tuple(alias.name.split("."))
            yield alias.asname or module[0], Import(0, module if alias.asname else module[:1]), Import(0, module)
    elif isinstance(node, ast.ImportFrom):
        module = tuple(node.module.split(".")) if node.module else ()
        for alias in node.names:
            imported = Import(node.level, module, None if alias.name == "*" else alias.name)
            yield alias.asname or alias.name, imported, imported


def _bound_by(node: ast.stmt | ast.expr) -> set[str]:
    if isinstance(node, ast.Expr):
        return {"__doc__"} if isinstance(node.value, ast.Constant) else set()
    names = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Load):
            names.add(each.id)
        elif isinstance(each, _Definition | ast.ClassDef):
            names.add(each.name)
    return names


def _inner_readers(node: _Definition) -> Iterator[_Definition]:
    """A decorator runs on import, and only defines the function that reads annotations. Its own traces tell of that."""
    for each in ast.walk(node):
        if isinstance(each, _Definition) and each is not node and not each.decorator_list:
            is_innermost = not any(isinstance(part, _Definition) for part in ast.walk(each) if part is not each)
            if is_innermost and (ANNOTATIONS,) in _uses(each.body):
                yield each


def _uses(nodes: Iterable[ast.AST], without_bodies: Sequence[_Definition] = ()) -> set[Chain]:
    found: set[Chain] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        attributes: list[str] = []
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        chain = (node.id, *attributes) if isinstance(node, ast.Name) else ("", *attributes)
        if chain[0] and (attributes or isinstance(getattr(node, "ctx", None), ast.Load)):
            found.add(chain)
        if chain[0] in _SEES_ANYTHING or not _SEES_ANYTHING.isdisjoint(set(attributes) - {"eval", "exec"}):
            found.add((ANYTHING,))
        read = chain[:-1] if is_set else chain
        if read not in (("annotation",), ("__doc__",)):
            found.update((what,) for what, words in _READERS.items() if not words.isdisjoint(read))
        if chain == ("globals",):
            found.add((OWN_MODULE,))
        if isinstance(node, ast.Subscript | ast.Call):
            subject = node.value if isinstance(node, ast.Subscript) else node.func
            key = node.slice if isinstance(node, ast.Subscript) else next(iter(node.args), None)
            finds_module = _is_sys_modules(subject) or getattr(subject, "attr", "") == "importorskip"
            if finds_module and isinstance(key, ast.Constant):
                found.add((MODULE, str(key.value)))
            elif finds_module:
                found.add((OWN_MODULE if isinstance(key, ast.Name) and key.id == "__name__" else ANYTHING,))
            if isinstance(getattr(node, "ctx", None), ast.Store) and _is_globals(subject) and key:
                waiting.append(key)
                continue
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) < 200:
            if _NAME_IN_TEXT.fullmatch(name := node.value.rpartition("/")[2]):
                found.add((TEXT, name))
        elif isinstance(node, ast.ImportFrom):  # it fails if the name has gone
            found.update((name, "") for name, _, _ in _imports(node))
        elif isinstance(node, _Definition) and node in without_bodies:
            waiting += [node.args, *filter(None, [node.returns])]
        else:
            waiting += ast.iter_child_nodes(node)
    return found


def _is_sys_modules(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute) and node.attr == "get":
        node = node.value
    return isinstance(node, ast.Attribute) and node.attr == "modules" and getattr(node.value, "id", "") == "sys"


def _is_globals(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "globals"
