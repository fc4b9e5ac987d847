"""Notes the code that this process runs and the files that it reads, at once, since a server ends by being killed.

It runs in the tests' children too, so it imports nothing that Python has not. It must survive any test's patches, and
so calls only what it took hold of at the start. An entry is a kind, a tab, a value and a NUL; traces.py explains them.
"""

from __future__ import annotations

import _posixsubprocess
import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any, Callable

LOG_VARIABLE, TOP_VARIABLE = "GPUMATRIX_TRACE_LOG", "GPUMATRIX_TRACE_TOP"
_TOOL, _TOOL_NAME = 4, "gpumatrix"
_WRITES = os.O_WRONLY | os.O_RDWR
_AGENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + "/"
_SYSTEM = ("/bin/", "/dev/", "/etc/", "/lib/", "/lib64/", "/proc/", "/run/", "/sbin/", "/sys/", "/usr/")
_INSTALLED = ("/site-packages/", "/dist-packages/")
_PYTEST = ("/_pytest/", "/pluggy/", "-packages/coverage/")
# They read Python files and folders in order to import them or to quote them, which other entries cover.
_IMPORTERS = (
    *_PYTEST,
    "<frozen importlib",
    "<frozen zipimport",
    "/importlib/metadata",
    "/importlib_metadata/",
    "/pkg_resources/",
    "/linecache.py",
    "<frozen linecache",
    "/bdb.py",
    _AGENT,
)
# They act for their caller.
_GO_BETWEENS = (
    "/pathlib",
    "/tokenize.py",
    "/inspect.py",
    "<frozen os>",
    "/os.py",
    "/glob.py",
    "/contextlib.py",
    "/dis.py",
)
_INSTALL, _SKIMS = "_gpumatrix_project", "_resolves_its_path"  # under `image.install`, at every module
_WRITE_METHODS = ("/dataclasses.py", "/collections/__init__.py", "/attr/_make.py")  # which name only fields
_FILTERS = ("cat", "head", "tail", "less", "more", "wc", "sort")  # given no file, they read only their input
_GIT_FACTS = ("version", "rev-parse", "describe", "config", "branch", "log")  # as for a version number
# These of inspect's look at a function's signature alone.
_SIGNATURE_READERS = ("_signature_from_function", "_signature_is_functionlike", "_has_code_flag")


class Recorder:
    def __init__(self, log: str, top: str) -> None:
        self.log, self._top = log, top.rstrip("/") + "/"
        self._open, self._write, self._close, self._cwd = os.open, os.write, os.close, os.getcwd
        self._getpid, self._thread, self._frame = os.getpid, _thread.get_ident, sys._getframe
        self._open_text = open
        self._standard = os.path.dirname(os.__file__) + "/"
        self._libraries = (*_SYSTEM, self._standard, *(f"{sys.base_prefix}/{name}/" for name in ("lib", "bin")))
        self._seen: set[tuple[str, str]] = set()
        self._busy: set[int] = set()  # threads that are in a hook, whose own doings raise events too
        self._places: dict[str, str] = {}  # for each name that code gives as its file: the path, or "" for a library
        self._monitoring: Any = getattr(sys, "monitoring", None)
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.listdir": self._listed,
            "os.scandir": self._listed,
            "os.rename": lambda _, __, to, *rest: self._note_path("wrote", to),
            "sqlite3.connect": lambda _, path: self._note_path("opened", path),
            "ctypes.dlopen": lambda _, path: self._note_path("opened", path if "/" in str(path) else None),
            "exec": self._executed,
            "import": self._imported,
            "object.__getattr__": self._looked_inside,
            "pickle.find_class": lambda _, module, name: self.note("name", str(name).partition(".")[0]),
            "os.exec": lambda caller, path, words, env: self._spawned(caller, self._getpid(), words),
            "os.system": lambda caller, command: self._spawned(caller, 0, ["sh", command]),
            "socket.bind": lambda *_: self.note("serves", ""),
            "socket.connect": self._connected,
        }

    def start(self) -> None:
        self.note("started", str(self._getpid()), once=False)
        sys.addaudithook(self._audit)
        os.register_at_fork(after_in_child=self._busy.clear)  # a new thread there may get a lost one's number
        if self._monitoring and self._monitoring.get_tool(_TOOL) is None:
            self._monitoring.use_tool_id(_TOOL, _TOOL_NAME)
            self._monitoring.register_callback(_TOOL, self._monitoring.events.PY_START, self._function_started)
            self._monitoring.set_events(_TOOL, self._monitoring.events.PY_START)
        else:
            self._monitoring = None
            self.note("blind", "")
        self._follow_children()
        self._follow_imports_by_name()

    def switch(self, log: str) -> None:
        """What this process has noted so far stays in the log that it leaves."""
        self.log = os.environ[LOG_VARIABLE] = log
        self.note("begun", "", once=False)

    def finish(self) -> None:
        """A log without this entry is not whole."""
        self.note_mapped_files()
        if self._monitoring and not self._monitoring.get_events(_TOOL):
            self.note("never", "another tool displaced the recorder")
        self.note("finished", "", once=False)

    def note_mapped_files(self) -> None:
        """Native code opens libraries, and maps data, with no event."""
        try:
            descriptor = self._open("/proc/self/maps", os.O_RDONLY)
            with self._open_text(descriptor, encoding="utf-8", errors="surrogateescape") as lines:
                paths = {line[line.find("/") : -1] for line in lines if "/" in line}
        except OSError:
            return
        for path in paths:
            self._note_path("opened", None if path.endswith(" (deleted)") else path)

    def note(self, kind: str, value: str, *, once: bool = True) -> None:
        if once and (kind, value) in self._seen:
            return
        self._seen.add((kind, value))
        try:  # opened anew each time, since tests close descriptors
            descriptor = self._open(self.log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            try:
                self._write(descriptor, f"{kind}\t{value}\0".encode("utf-8", "surrogateescape"))
            finally:
                self._close(descriptor)
        except (OSError, UnicodeError):  # as in a test that uses up its descriptors
            self._seen.discard((kind, value))
            self.finish = lambda: None  # type: ignore[method-assign]

    def _absolute(self, path: str) -> str:
        """Empty for what is part of the image or the machine."""
        path = path if path.startswith("/") else f"{self._cwd()}/{path}"
        if "/gpumatrix-project-" in path:  # links to the checkout, among the installed packages
            return path
        is_installed = "-packages/" in f"{path}/" and any(folder in f"{path}/" for folder in _INSTALLED)
        if is_installed or "/__pycache__" in path or ".pyc." in f"{path[-24:]}." or path.startswith(_AGENT):
            return ""
        is_project = f"{path}/".startswith(self._top) or "/../" in path
        return "" if not is_project and f"{path}/".startswith(self._libraries) else path

    def _note_path(self, kind: str, path: Any) -> None:
        if path is not None and not isinstance(path, int) and (place := self._absolute(_text(path))):
            self.note(kind, place)

    def _place_of(self, code: CodeType) -> str:
        name = code.co_filename
        if name not in self._places:
            self._places[name] = "" if name.startswith("<") else self._absolute(name)
        return self._places[name]

    # Python's events

    def _function_started(self, code: CodeType, _: int) -> object:
        if code.co_name == "findsource" and code.co_filename.endswith("/inspect.py"):
            frame = self._frame(1)
            self._guarded(self._source_sought, frame, (frame.f_locals.get("object"),))
            return None
        if code.co_name != "<module>" and self._places.get(code.co_filename) != "":
            if self._thread() in self._busy:  # a finalizer or a signal's handler has cut in
                self._note_code(None, "ran", code)
            self._guarded(self._note_code, None, ("ran", code))
        return self._monitoring.DISABLE

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._handlers:
            self._guarded(self._handlers[event], self._frame().f_back, arguments)

    def _guarded(self, handle: Callable[..., None], caller: FrameType | None, arguments: tuple[Any, ...]) -> None:
        thread = self._thread()
        if thread in self._busy:
            return
        self._busy.add(thread)
        try:
            handle(caller, *arguments)
        except Exception as error:  # it would be raised in the test
            self.note("never", f"the recorder met {type(error).__name__}")
        finally:
            self._busy.discard(thread)

    def _note_code(self, _: object, kind: str, code: CodeType) -> None:
        if place := self._place_of(code):
            self.note(kind, f"{code.co_firstlineno} {place}")

    def _looked_inside(self, caller: FrameType | None, subject: Any, attribute: str) -> None:
        """A compiler reads a function that never starts."""
        if attribute != "__code__" or not self._place_of(subject.__code__):
            return
        reader = caller
        while reader is not None and any(part in reader.f_code.co_filename for part in _GO_BETWEENS):
            reader = reader.f_back
        file = "" if reader is None else reader.f_code.co_filename
        is_standard = file.startswith((self._standard, "<frozen")) and "-packages/" not in file
        reads_signature = caller is not None and caller.f_code.co_name in _SIGNATURE_READERS
        if not (is_standard or reads_signature or _acts_for(reader, (*_PYTEST, _AGENT))):
            self._note_code(None, "read", subject.__code__)

    def _source_sought(self, caller: FrameType, subject: Any) -> None:
        module = sys.modules.get(subject.__module__) if isinstance(subject, type) else subject
        if isinstance(module, type(sys)) and not _acts_for(caller, _PYTEST):
            self._note_path("opened", vars(module).get("__file__"))

    def _opened(self, caller: FrameType | None, path: Any, _: object, flags: int) -> None:
        if isinstance(path, int) or path is self.log:
            return
        if caller is not None and caller.f_code.co_name == _SKIMS and caller.f_globals.get("__name__") == _INSTALL:
            return
        if flags & _WRITES:
            self._note_path("wrote", path)
        if caller is not None and caller.f_code.co_name == "get_data":  # a loader reads for others too
            caller = caller.f_back or caller
        is_read = not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        if is_read and not (str(path).endswith(".py") and _acts_for(caller, _IMPORTERS)):
            self._note_path("opened", path)

    def _listed(self, caller: FrameType | None, path: Any) -> None:
        if not _acts_for(caller, _IMPORTERS):
            self._note_path("listed", "." if path is None else path)

    def _executed(self, caller: FrameType | None, code: Any) -> None:
        by = "" if caller is None else caller.f_code.co_filename
        if caller is not None and by.endswith("/_pytest/assertion/rewrite.py") and "module" in caller.f_locals:
            # Its bytecode may have been compiled where the checkout had another path.
            self._places[code.co_filename] = self._absolute(caller.f_locals["module"].__spec__.origin)
        place = self._place_of(code)
        if by.startswith("<frozen importlib") or by.endswith("/_pytest/assertion/rewrite.py"):
            self._note_path("loaded", place or None)
            if place and _is_loading_by_path(caller):  # no name leads to what it holds
                self.note("opened", place)
        elif place:  # as a script
            self.note("opened", place)
            self._note_names(code)
        is_project = place.startswith(self._top)
        is_generated = code.co_filename.startswith("<") and not code.co_filename.startswith("<frozen")
        is_generated &= not by.endswith(_WRITE_METHODS)
        if (place and not is_project) or (is_generated and not _is_importing_a_library(caller, self._place_of)):
            self._note_names(code)

    def _note_names(self, code: CodeType) -> None:
        """Of code whose source the host does not read, such as a doctest's or a script's."""
        for name in code.co_names:
            self.note("name", name)
        for constant in code.co_consts:
            if isinstance(constant, type(code)):
                self._note_names(constant)

    def _imported(self, _: object, name: str, file: str | None, *rest: object) -> None:
        """A new file of this name could be found in its place."""
        package, _, last = name.rpartition(".")
        if not package:
            self.note("sought", name)
        for folder in getattr(sys.modules.get(package), "__dict__", {}).get("__path__") or ():
            self._note_path("sought", f"{folder}/{last}")
        self._note_path("opened", file)

    def _connected(self, _: object, connection: Any, address: Any) -> None:
        host = str(address[0]) if isinstance(address, tuple) else ""
        if not host or host.startswith("127.") or host in ("localhost", "::1", "0.0.0.0", "::"):
            self.note("calls", str(address[1]) if host or isinstance(address, tuple) else "")
        elif connection.type & 0xF != 2:  # connecting a datagram socket sends nothing, and only finds one's own address
            self.note("reaches", host)

    # What raises no event

    def _spawned(self, caller: FrameType | None, pid: int, words: Any) -> None:
        program, *rest = map(_text, words)
        name, operands = program.rpartition("/")[2], [word for word in rest if not word.startswith("-")]
        if name == "git":
            reads_no_file = not operands or rest[:2] == ["show", "-s"] or bool({*operands[:2]} & {*_GIT_FACTS})
        else:
            reads_no_file = rest == ["--version"] or (name in _FILTERS and not operands)
        # What a library asks as it is imported is part of that library.
        if not (reads_no_file or _is_importing_a_library(caller, self._place_of)):
            self.note("spawned", f"{pid} {program}", once=False)
        self._note_path("opened", program if "/" in program else None)

    def _follow_children(self) -> None:
        def following(original: Callable[..., int], words_at: int) -> Callable[..., int]:
            def spawn(*arguments: Any, **keywords: Any) -> int:
                __tracebackhide__ = True
                pid = original(*arguments, **keywords)
                self._guarded(self._spawned, self._frame(1), (pid, arguments[words_at]))
                return pid

            return spawn

        _posixsubprocess.fork_exec = following(_posixsubprocess.fork_exec, 0)
        if "_fork_exec" in vars(sys.modules.get("subprocess", sys)):
            vars(sys.modules["subprocess"])["_fork_exec"] = _posixsubprocess.fork_exec
        for name in {"posix_spawn", "posix_spawnp"} & vars(os).keys():
            setattr(os, name, following(getattr(os, name), 1))

    def _follow_imports_by_name(self) -> None:
        """`import_module` calls this check first, even for a module that it has. It is off the stack by the import."""
        bootstrap: Any = sys.modules["_frozen_importlib"]
        check = bootstrap._sanity_check

        def asked(caller: FrameType | None, name: str, package: str, level: int) -> None:
            while caller is not None and "importlib" in caller.f_code.co_filename:
                caller = caller.f_back
            if not _acts_for(caller, (*_PYTEST, _AGENT)):
                name = bootstrap._resolve_name(name, package, level) if level else name
                self._imported(None, name, None)
                self.note("asked", name)

        def checking(name: str, package: str, level: int) -> None:
            check(name, package, level)
            self._guarded(asked, self._frame(1), (name, package, level))

        bootstrap._sanity_check = checking

    def note_module_names(self) -> None:
        for name, module in list(sys.modules.items()):
            # A lazy module would load itself if it were asked.
            is_module = issubclass(type(module), type(sys))
            file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
            if isinstance(file, str) and (path := self._absolute(file)):
                self.note("module", f"{name} {path}")


def _text(path: Any) -> str:
    path = path.__fspath__() if hasattr(path, "__fspath__") else path
    return path.decode("utf-8", "surrogateescape") if isinstance(path, bytes) else str(path)


def _acts_for(frame: FrameType | None, packages: tuple[str, ...]) -> bool:
    """Whether the first frame that is no mere go-between is in one of these."""
    while frame is not None:
        file = frame.f_code.co_filename
        if any(part in file for part in packages):
            return True
        if not any(part in file for part in _GO_BETWEENS):
            return False
        frame = frame.f_back
    return False


def _is_loading_by_path(frame: FrameType | None) -> bool:
    """Whether something other than an import or pytest has asked for a module to be run."""
    while frame is not None and frame.f_code.co_name in ("_call_with_frames_removed", "exec_module"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name != "_load_unlocked" and not _acts_for(frame, _PYTEST)


def _is_importing_a_library(frame: FrameType | None, place_of: Callable[[CodeType], str]) -> bool:
    while frame is not None and not place_of(frame.f_code):
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            return True
        frame = frame.f_back
    return False


recorder: Recorder | None = None


def start() -> None:
    global recorder
    if LOG_VARIABLE in os.environ and TOP_VARIABLE in os.environ:
        recorder = Recorder(os.environ[LOG_VARIABLE], os.environ[TOP_VARIABLE])
        recorder.start()
