"""Each way in which an edit can reach a test. --reuse must run that test, and should leave the others alone."""

import subprocess
import sys
import textwrap

import pytest

from support.libraries import needs
from support.reuse import Reusing, files, red_files
from support.services import python_312

PYTHON = "[sys.executable"
# Stands for a compiler: it runs a function's source, and never the function.
COMPILER = """
import inspect, textwrap
class jit:
    def __init__(self, function): self.source, self.names = inspect.getsource(function), function.__globals__
    def __call__(self, *args):
        names = dict(self.names)
        exec(textwrap.dedent(self.source).partition("\\n")[2], names)
        return names[self.source.split("def ")[1].partition("(")[0]](*args)
"""
SERVER = """
import socket
def answer(): return b"1"
def serve():
    server = socket.create_server(("127.0.0.1", 0))
    print(server.getsockname()[1], flush=True)
    while True: server.accept()[0].sendall(answer())
"""

# By name: the module of that name, its test, and the edit to the module that breaks the test. M is the module.
HOLES = {
    "body": ("def f(): return 1", "assert M.f() == 1", "1", "2"),
    "nested": ("def f():\n    def g(): return 1\n    return g()", "assert M.f() == 1", "1", "2"),
    "constant": ("N = 1\ndef f(): return N", "assert M.f() == 1", "1", "2"),
    "derived": ("N = 1\nTABLE = {'a': N + 1}", "assert M.TABLE['a'] == 2", "N = 1", "N = 5"),
    "default": ("def f(x=1): return x", "assert M.f() == 1", "1", "2"),
    "signature": ("def f(): pass", "pytest.raises(TypeError, M.f, 1)", "f()", "f(x)"),
    "docstring": ("def f():\n    'one'", "assert M.f.__doc__ == 'one'", "one", "two"),
    "decorator": ("class C:\n    @property\n    def p(self): return 1", "assert M.C().p == 1", "@property", ""),
    "attribute": ("class A: n = 1\nclass B(A): pass", "assert M.B.n == 1", "1", "2"),
    "override": ("class C:\n    n = 1", "assert M.C()", "n = 1", "n = 1\n    def __len__(self): return 0"),
    "builtin": ("def f(): return len('a')", "assert M.f() == 1", "def f", "def len(x): return 0\ndef f"),
    "lost_import": ("import json\ndef f(): return json.dumps(1)", "assert M.f()", "import json", ""),
    "condition": ("ON = True\nif ON: N = 1\nelse: N = 2", "assert M.N == 1", "True", "False"),
    "reflection": ("N = 1", "assert getattr(M, 'n'.upper()) == 1", "1", "2"),
    "by_string": ("N = 1", "assert importlib.import_module('by_' + 'string').N == 1", "1", "2"),
    "by_dict": ("N = 1", "assert M.__dict__['N'] == 1", "1", "2"),
    "by_locals": ("N = 1\nALL = dict(locals())", "assert M.ALL['N'] == 1", "1", "2"),
    "walrus": ("if N := 1: pass", "assert M.N == 1", "1", "2"),
    "tried": ("try:\n    from os import sep\n    N = 1\nexcept ImportError: pass", "assert M.N", "sep", "gone"),
    "method_text": ("class C:\n    def f(self): 'one'", "assert M.C.f.__doc__ == 'one'", "one", "two"),
    "hinted": ("T = int\ndef f(x: T): pass", "assert M.f.__annotations__ == {'x': int}", "int", "str"),
    "compiled": ("N = 1", "py_compile.compile('compiled' + '.p' + 'y', doraise=True)", "1", "("),
    "in_script": ("SHOWN = 1", "runpy.run_path('example.py', run_name='__main__')", "1", "2"),
    "patched": ("N = 1", "monkeypatch.setattr('patched.N', 5)", "N =", "K ="),
    "in_text": ("IN_TEXT = 1", "doctest.run_docstring_examples('>>> import in_text; f(in_text.IN_TEXT)', {'f': f})"
                "; assert SEEN == [1]", "1", "2"),
    "source": ("class C:\n    def f(self): return 1", "assert '1' in inspect.getsource(M.C)", "1", "2"),
    "kernel": ("from compiler import jit\n@jit\ndef k(): return 1\ndef launch(): return k()", "assert M.launch() == 1",
               "1", "2"),
    "callee": ("from compiler import jit\n@jit\ndef inner(): return 1\n@jit\ndef k(): return inner()",
               "assert M.k() == 1", "1", "2"),
    "fork": ("def f(): return 0", "assert os.waitpid(os.fork() or os._exit(M.f()), 0)[1] == 0", "0", "1"),
    "spawn": ("def f(): return 1", "assert get_context('spawn').Pool(1).apply(M.f) == 1", "1", "2"),
    "child": ("def f(): return 0", f"subprocess.check_call({PYTHON}, '-c', 'import child; exit(child.f())'])",
              "0", "1"),
    "script": ("if __name__ == '__main__': exit(0)", f"subprocess.check_call({PYTHON}, 'script.py'])", "0", "1"),
    "server": (
        SERVER,
        f"server = subprocess.Popen({PYTHON}, '-c', 'import server; server.serve()'], stdout=subprocess.PIPE)\n"
        "said = socket.create_connection(('127.0.0.1', int(server.stdout.readline()))).recv(1)\n"
        "server.kill(), server.wait()\nassert said == b'1'",
        'b"1"',
        'b"2"',
    ),
}  # fmt: skip
# By name: some modules, a test's imports and body, and the edit to the first module that breaks it.
BETWEEN_MODULES = {
    "submodule": ({"outer/__init__.py": "from .inner import a", "outer/inner.py": "a = b = 1"}, "import outer",
                  "assert outer.inner.b", "from .inner import a", ""),
    "starred_setup": ({"common.py": "N = 1"}, "from common import *", "pass", "N = 1", "def setup_function(): 1 / 0"),
    "starred_twice": ({"deep.py": "N = 1", "middle.py": "from deep import *", "top.py": "from middle import *"},
                      "import top", "assert vars(top)['N'] == 1", "1", "2"),
    "circle": ({"ring/first.py": "N = 1", "ring/__init__.py": "from .first import *\nfrom .second import *",
                "ring/second.py": "from ring import *\ndef f(): return N", "a_user.py": "import ring\nK = ring.N"},
               "import a_user, ring", "assert ring.f() == 1", "1", "2"),
    "odd_folder": ({"my-packages/odd.py": "def f(): return 1"}, "sys.path.append('my-packages'); import odd",
                   "assert odd.f() == 1", "1", "2"),
}  # fmt: skip
HEAD = """
import doctest, importlib, inspect, py_compile, runpy, socket
from multiprocessing import get_context
SEEN = []
def f(value): SEEN.append(value)
"""


@pytest.fixture(params=["3.12", "older"])
def reusing(request, project):
    if request.param == "older" and sys.version_info >= (3, 12):
        pytest.skip("this Python sees functions run")
    return Reusing(project, python_312() if request.param == "3.12" else None)


@pytest.fixture
def traced(project):
    return Reusing(project, python_312())


def case(project, name, body, head=""):
    project.suite(f"{HEAD}{head}\ndef test(monkeypatch):\n{textwrap.indent(body, '    ')}", f"tests/test_{name}.py")


def bystander(project):
    project.write("other.py", "def f(): return 1\nf.__doc__ = 'set, which reads no docstring'")
    case(project, "bystander", "assert other.f() == 1", "import other")


def test_every_edit_runs_the_file_that_it_breaks_and_no_other(reusing):
    project = reusing.project
    bystander(project)
    project.write("../site-packages/compiler.py", COMPILER)
    project.matrix(env={"PYTHONPATH": "../site-packages"})
    for name, (module, body, _, _) in HOLES.items():
        project.write(f"{name}.py", module + "\n")
        # Some reach their module by no import of their own, though another file has loaded it.
        case(project, name, body, f"import {name} as M" if "M" in body.replace("IN_TEXT", "") else "")
    case(project, "loads_them", "pass", "import by_string, patched, in_text, in_script")
    project.write("example.py", "import in_script\nif __name__ == '__main__': assert in_script.SHOWN == 1")
    for name, (modules, head, body, _, _) in BETWEEN_MODULES.items():
        for path, text in modules.items():
            project.write(path, text + "\n")
        case(project, name, body, head)
    for name in ("data.txt", "listed/a.txt", "linked.txt"):
        project.write(name, "1")
    (project.root / "link").symlink_to("linked.txt")
    outside = project.write("../outside.txt", "1")
    case(project, "data", "assert Path('data.txt').read_text() == '1'")
    case(project, "link", "assert Path('link').read_text() == '1'")
    case(project, "outside", f"assert Path({str(outside)!r}).read_text() == '1'")
    case(project, "listing", "assert os.listdir('listed') == ['a.txt']")
    case(project, "absent", "pytest.raises(FileNotFoundError, open, 'absent.txt')")
    case(project, "optional", "pytest.raises(ImportError, lambda: importlib.import_module('opt' + 'ional'))")
    project.write("package/__init__.py", "")
    case(project, "backend", "try: from package import backend\nexcept ImportError: return\nassert False")
    assert reusing.run().code == 0
    assert files(reusing.run()) == set()

    for name, (_, _, old, new) in HOLES.items():
        reusing.edit(f"{name}.py", old, new)
    for modules, _, _, old, new in BETWEEN_MODULES.values():
        reusing.edit(next(iter(modules)), old, new)
    new = ("listed/b.txt", "absent.txt", "optional.py", "package/backend.py")
    for name in ("data.txt", "linked.txt", "../outside.txt", *new):
        reusing.edit(name, None, "2")
    finished = reusing.run()
    others = {"data", "link", "outside", "listing", "absent", "optional", "backend"}
    assert red_files(finished) == {*HOLES, *BETWEEN_MODULES, *others}
    assert "bystander" not in files(finished)


def test_only_the_files_that_ran_a_function_depend_on_its_body(traced):
    project = traced.project
    project.write("lib.py", "import functools\n@functools.cache\ndef cached(): return 1\ndef plain(): return 1\n")
    told = "T = int\ndef f(): 'one'\ndef hinted(x: T): pass\n"
    project.write("told.py", told + "def show(g): return g.__doc__\ndef of_f(): return show(f)\n")
    case(project, "its_text", "assert told.of_f() == 'one'", "import told")
    project.write("hints.py", "import inspect, told\ndef shown(g): return str(inspect.signature(g))\n")
    case(project, "its_hint", "assert 'int' in hints.shown(told.hinted)", "import hints, told")
    attached = "def auto(cls):\n    def show(self): return str(inspect.signature(cls.__init__))\n"
    attached += (
        "    cls.show = show\n    return cls\n@auto\nclass Shown:\n    def __init__(self, x: told.T = 0): pass\n"
    )
    project.write("attached.py", f"import inspect, told\n{attached}")
    case(project, "its_attached_hint", "assert 'int' in attached.Shown().show()", "import attached")
    case(project, "other_text", "assert told.show(len)", "import told")
    for name in ("first", "second"):
        case(project, name, "assert lib.cached() == 1", "import lib")
    case(project, "plain", "assert lib.plain() == 1", "import lib")
    traced.run()
    traced.edit("lib.py", "import functools", "# a comment\n\nimport functools, json")
    traced.edit("README.md", None, "words")
    traced.edit("scripts/unused.py", None, "print(1)")
    assert traced.reasons() == {}
    traced.edit("lib.py", "return 1", "return 2")
    assert traced.reasons() == dict.fromkeys(["first", "second"], "cached in lib.py changed")
    traced.edit("told.py", "int\ndef f(): 'one'", "str\ndef f(): 'two'")
    assert traced.reasons().keys() == {"first", "second", "its_text", "its_hint", "its_attached_hint"}


@pytest.mark.slow
def test_a_file_depends_on_what_another_left_for_it(traced):
    """In a worker that is kept for its costly fixture, and in a file that another worker wrote."""
    project = traced.project
    project.write("lib.py", "def model(): return 1\ndef table(): return '1'\n")
    project.suite(
        """
        import lib
        @pytest.fixture(scope="session")
        def costly(): time.sleep(2.1); return lib.model()
        @pytest.fixture(scope="session")
        def on_disk(tmp_path_factory):
            path = tmp_path_factory.getbasetemp().parent / "table"
            if not path.exists(): path.write_text(lib.table())
            return path.read_text()
        """,
        "tests/conftest.py",
    )
    for name, fixture in (("a", "on_disk"), ("b", "on_disk"), ("c", ""), ("d", "costly"), ("e", "costly")):
        project.suite(f"def test({fixture}): pass", f"tests/test_{name}.py")
    workers = {result["test"] for result in traced.run().report["results"]}
    assert len(workers) == 5
    traced.edit("lib.py", "return 1", "return 2")
    assert traced.reasons().keys() == {"d", "e"}
    traced.edit("lib.py", "'1'", "'2'")
    assert traced.reasons().keys() == {"a", "b", "d", "e"}


EVERYTHING = {
    "a new fixture": ("tests/conftest.py", "pass", "import pytest\n@pytest.fixture(autouse=True)\ndef f(): 1"),
    "a new conftest": ("conftest.py", None, ""),
    "a function that ran on import": ("lib.py", "def early(): return 1", "def early(): return 2"),
    "a registration": ("lib.py", "early()\n", "early()\nimport os\nos.environ['A'] = '1'\n"),
    "a function that was handed over": ("lib.py", "def back(): return 1", "def back(): return 2"),
    "a subclass that registers itself": ("lib.py", "kind = 1", "kind = 2"),
    "another test file's patch": ("tests/test_other.py", "def test", "import lib\nlib.early = None\ndef test"),
    "a new test file's patch": ("tests/test_new.py", None, "import lib\nlib.early = None\n"),
    "a new import that acts": ("lib.py", "import atexit", "import atexit, acts"),
    "a new import of a class that registers itself": ("lib.py", "import atexit", "import atexit, plugin"),
    "a lost import of a package that registers": ("lib.py", "import colorsys, backends", "import colorsys"),
    "a lost import of a library's module": ("lib.py", "import xml.dom", "import xml"),
    "an import that passes a setting": ("ordered.py", "A[0] = 1\nB[0] = 1\nimport os", "import os\nA[0] = 1\nB[0] = 1"),
    "a bare call of a builtin": ("lib.py", "early()\n", "early()\nglobals().update(A=1)\n"),
    "a module that was loaded by its path": ("tool.py", "1", "2"),
    "an extension that git ignores": ("backends/_C.so", None, ""),
    "a module that hides another": ("colorsys.py", None, ""),
    "a native source": ("kernel.cu", "1", "2"),
    "a build file": ("setup.py", None, ""),
    "pytest's settings": ("pytest.ini", None, "[pytest]"),
    "a file that nothing was seen to read": ("weights.bin", "1", "2"),
    "Python that cannot be read": ("lib.py", "def unused():", "def unused(:"),
}  # fmt: skip


@pytest.mark.slow
def test_what_may_reach_any_test_runs_them_all(traced):
    project = traced.project
    project.write(
        "lib.py",
        """
        import atexit, importlib.util, ordered
        import colorsys, backends
        import xml.dom
        spec = importlib.util.spec_from_file_location("tool", "tool" + ".p" + "y")
        spec.loader.exec_module(tool := importlib.util.module_from_spec(spec))
        def early(): return 1
        VALUE = early()
        def back(): return 1
        atexit.unregister(back)
        class Base:
            def __init_subclass__(cls): pass
        class Plugin(Base): kind = 1
        def unused(): pass
        """,
    )
    for name, text in (("acts.py", "print()"), ("kernel.cu", "1"), ("weights.bin", "1"), ("tests/conftest.py", "pass")):
        project.write(name, text)
    project.write("plugin.py", "import lib\nclass Other(lib.Base): pass")
    project.write("backends/__init__.py", "from . import cuda")
    project.write("backends/cuda.py", "print()")
    project.write("ordered.py", "A = B = {}\nA[0] = 1\nB[0] = 1\nimport os")
    project.write("tool.py", "N = 1")
    project.write(".gitignore", "*.so")
    project.write("tests/test_bystander.py", "def test(): pass")
    project.write("tests/test_other.py", "import lib, os\ndef test(): open('kernel.cu').close(), os.listdir()")
    project.commit()
    traced.run()
    spared = []
    for what, (name, old, new) in EVERYTHING.items():
        traced.edit(name, old, new)
        spared += [what] * ("bystander" not in traced.reasons())
        (project.root / name).unlink() if old is None else traced.edit(name, new, old)
    assert spared == []
    assert traced.reasons() == {}


def test_what_the_recorder_cannot_see_is_not_trusted(traced):
    project = traced.project
    bystander(project)
    project.write("unseen.py", "")
    case(project, "no_site", f"subprocess.check_call({PYTHON}, '-S', 'unseen.py'])")
    case(project, "no_variables", f"subprocess.check_call({PYTHON}, 'unseen.py'], env={{}})")
    case(project, "shell", "assert not os.system('cat unseen.py')")
    case(project, "commit", "subprocess.call(['git', 'show', '-s', '--pretty=%cI'])")  # as pytest-benchmark does
    hidden = "monkeypatch.setitem(sys.modules, 'xml', None)\npytest.raises(ImportError, __import__, 'xml.gone')"
    case(project, "hides_a_package", hidden)
    case(project, "remote", "subprocess.check_call(['ssh', 'node'], executable='/bin/true')")
    case(project, "displaced", "sys.monitoring.set_events(4, 0)")
    # The event that a connection raises, with no packet sent.
    case(project, "network", "sys.audit('socket.connect', socket.socket(), ('models.example', 443))")
    project.suite("@pytest.mark.no_reuse\ndef test(): pass", "tests/test_marked.py")
    project.suite("@pytest.fixture\ndef benchmark(): pass\ndef test(benchmark): pass", "tests/test_timed.py")
    assert traced.run().code == 0
    always = {
        "displaced": "another tool displaced the recorder",
        "network": "it connected to models.example",
        "remote": "it ran ssh",
        "marked": "it has the marker no_reuse",
        "timed": "it has a benchmark",
    }
    assert traced.reasons() == always
    traced.edit("unseen.py", None, "exit(1)")
    assert traced.reasons().keys() - always.keys() == {"no_site", "no_variables", "shell"}


def test_a_server_that_no_test_started_is_not_trusted(traced):
    case(traced.project, "client", "socket.create_connection(('127.0.0.1', int(os.environ['PORT']))).close()")
    case(traced.project, "free_port", "socket.create_server(('127.0.0.1', 0)).close()")
    with subprocess.Popen([sys.executable, "-c", SERVER + "serve()"], stdout=subprocess.PIPE, text=True) as server:
        try:
            traced.project.env["PORT"] = server.stdout.readline().strip()
            assert traced.run().code == 0
        finally:
            server.kill()
    assert traced.reasons() == {"client": "it used a server that no test started"}


def test_a_library_that_git_ignores_counts_by_its_content(traced):
    project = traced.project
    bystander(project)
    project.write(".gitignore", "*.so\n")
    case(project, "native", "assert ctypes.CDLL('./built.so').f() == 1")
    project.commit()

    def build(value):
        command = ["cc", "-shared", "-xc", "-o", project.root / "built.so", "-"]
        subprocess.run(command, input=f"int f(void) {{ return {value}; }}", text=True, check=True)

    build(1)
    traced.run()
    build(2)
    assert traced.reasons() == {"native": "built.so changed"}


def test_a_model_counts_by_its_resolved_revision(traced, tmp_path):
    bystander(traced.project)
    (tmp_path / "hub" / "refs").mkdir(parents=True)
    (tmp_path / "hub" / "refs" / "main").write_text("aaa")
    case(traced.project, "model", f"Path({str(tmp_path)!r}, 'hub/refs/main').read_text()")
    traced.run()
    (tmp_path / "hub" / "refs" / "main").write_text("bbb")
    assert traced.reasons() == {"model": f"{tmp_path}/hub/refs/main changed"}


def test_a_file_that_changes_while_the_tests_run_leaves_no_pass_that_needs_it(traced):
    traced.project.write("lib.py", "N = 1")
    case(traced.project, "a", "for text in ('N = 0', 'N = 1'): Path('lib.py').write_text(text)", "import lib")
    traced.run()
    assert "lib.py changed during that run" in traced.reasons()["a"]


@pytest.mark.slow
def test_a_setup_that_may_read_anything_leaves_only_an_unchanged_tree(traced):
    traced.project.matrix(setup=["cat seed.md > /dev/null"])
    bystander(traced.project)
    traced.project.write("seed.md", "1")
    traced.run()
    assert traced.reasons() == {}
    traced.edit("seed.md", "1", "2")
    assert "`setup`" in traced.reasons()["bystander"]


@needs("numba")
def test_numbas_callee_counts_though_its_cache_is_warm(project):
    reusing = Reusing(project)
    bystander(project)
    project.write("helper.py", "import numba\n@numba.njit\ndef inner(x): return x + 1")
    project.write("kernel.py", "import numba, helper\n@numba.njit(cache=True)\ndef outer(x): return helper.inner(x)")
    for name in ("cold", "warm"):
        case(project, name, "assert kernel.outer(1) == 2", "import kernel")
    assert reusing.run().code == 0
    reusing.edit("helper.py", "+ 1", "+ 2")
    finished = reusing.run()
    assert red_files(finished) == files(finished) == {"cold", "warm"}


@needs("torch")
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
def test_what_torch_compile_inlines_or_has_cached_counts(request, device):
    project = request.getfixturevalue("project" if device == "cpu" else "on_real_gpu")
    project.matrix({"targets": {"here": {"gpu": "none" if device == "cpu" else "any"}}}, isolate="file")
    reusing = Reusing(project)
    bystander(project)
    project.write("helpers.py", "def inlined(x): return x + 1\nclass Box:\n    def method(self, x): return x + 1\n")
    project.write("factor.py", "def scaled(grad): return grad * 2\n")
    project.write(
        "ops.py",
        """
        import torch, factor
        @torch.library.custom_op("mine::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor: return x * 2
        double.register_fake(torch.empty_like)
        double.register_autograd(lambda _, grad: factor.scaled(grad))
        """,
    )
    one = f"x = torch.ones(1, device={device!r}, requires_grad=True)\n"
    for turn in ("cold", "warm"):
        compiled = "assert torch.compile(lambda x: helpers.Box().method(helpers.inlined(x)))(x) == 3"
        case(project, f"inlined_{turn}", one + compiled, "import torch, helpers")
        backward = "torch.compile(lambda x: ops.double(x))(x).sum().backward()\nassert x.grad == 2"
        case(project, f"backward_{turn}", one + backward, "import torch, ops")
    assert reusing.run().code == 0
    assert reusing.reasons() == {}
    reusing.edit("helpers.py", "self, x): return x + 1", "self, x): return x + 5")
    reasons = reusing.reasons()
    assert "bystander" not in reasons
    assert all("helpers.py changed" in reasons[f"inlined_{turn}"] for turn in ("cold", "warm"))
    reusing.edit("factor.py", "* 2", "* 300")
    finished = reusing.run()
    assert red_files(finished) == files(finished) == {"inlined_cold", "inlined_warm", "backward_cold", "backward_warm"}


@needs("triton")
@pytest.mark.needs_gpu
def test_a_triton_kernel_counts_with_its_callees_and_constants(on_real_gpu):
    project = on_real_gpu
    project.matrix({"targets": {"gpu": {"gpu": "any"}}}, isolate="file")
    reusing = Reusing(project)
    head = "import torch, triton, triton.language as tl\n"
    project.write("shared.py", head + "STEP = tl.constexpr(1)\n@triton.jit\ndef inner(x): return x + 1\n")
    kernels = {"own": "x + 1", "callee": "inner(x)", "constant": "x + STEP", "spared": "x * 2"}
    for name, value in kernels.items():
        kernel = f"@triton.jit\ndef kernel(p):\n    x = tl.load(p)\n    tl.store(p, {value})\n"
        launch = "def launch():\n    x = torch.ones(1, device='cuda')\n    kernel[(1,)](x)\n    return x.item()\n"
        project.write(f"{name}.py", f"{head}from shared import STEP, inner\n{kernel}{launch}")
        for turn in ("cold", "warm"):
            case(project, f"{name}_{turn}", f"assert {name}.launch() == 2", f"import {name}")
    assert reusing.run().code == 0
    reusing.edit("own.py", "x + 1", "x + 2")
    assert reusing.reasons().keys() == {"own_cold", "own_warm"}
    reusing.edit("shared.py", "x + 1", "x + 2")
    reusing.edit("shared.py", "constexpr(1)", "constexpr(2)")
    finished = reusing.run()
    broken = {f"{name}_{turn}" for name in ("own", "callee", "constant") for turn in ("cold", "warm")}
    assert red_files(finished) == files(finished) == broken
