import subprocess
import sys
from xml.etree import ElementTree

from support.fleet import Fleet


def plain_pytest(folder, cards, source, *arguments):
    """Each test's (outcome, message), from a run that has only this plugin."""
    fleet = Fleet(folder / "fleet", cards)
    (folder / "test_it.py").write_text("import sys, pytest\nneeds_gpu = pytest.mark.needs_gpu\n" + source)
    command = [sys.executable, "-m", "pytest", "-p", "gpumatrix", "--strict-markers", "--junitxml=out.xml", *arguments]
    environ = fleet.environ(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    done = subprocess.run(command, cwd=folder, env=environ, capture_output=True, text=True)
    results = {
        case.get("name"): (case[0].tag, case[0].get("message")) if len(case) else ("passed", None)
        for case in ElementTree.parse(folder / "out.xml").iter("testcase")
    }
    return results, done


def test_it_skips_where_the_machine_does_not_fit(tmp_path):
    source = """
@pytest.fixture
def costly(): raise AssertionError("a skipped test's fixture ran")
@needs_gpu
def test_bare(): pass
@needs_gpu(2, capability="8.9", memory="20GB", exclusive=True)
def test_fits(): pass
@needs_gpu(count=3)
def test_count(costly): pass
@needs_gpu(capability="blackwell-rtx")
def test_family(): pass
@needs_gpu(memory="80GB")
class TestLarge:
    @needs_gpu(count=2)
    def test_both_markers_hold(self): pass
    @needs_gpu(2, "20GB")
    def test_closest_wins(self): pass
"""
    results, done = plain_pytest(tmp_path, ["L4", "H200"], source, "-rs")
    assert results == {
        "test_bare": ("passed", None),
        "test_fits": ("passed", None),
        "test_closest_wins": ("passed", None),
        "test_count": ("skipped", "needs 3 GPUs, and this machine has 2 that match"),
        "test_family": (
            "skipped",
            "needs compute capability 12.0 or 12.1; this machine has 8.9 (NVIDIA L4), 9.0 (NVIDIA H200)",
        ),
        "test_both_markers_hold": ("skipped", "needs 2 GPUs, and this machine has 1 that matches"),
    }
    assert "SKIPPED [1] test_it.py:" in done.stdout
    assert "marker.py" not in done.stdout


def test_bad_arguments_fail_only_their_test_even_without_a_gpu(tmp_path):
    mistakes = {
        "count=0": "count: expected a whole number",
        "count='2'": "count: expected a whole number",
        "memory=80": "memory: expected",
        "capability='hoper'": "capability: expected",
        "exclusive='no'": "exclusive: expected True or False",
        "gpus=2": "capability, exclusive, not gpus",
    }
    source = "".join(f"@needs_gpu({bad})\ndef test_{number}(): pass\n" for number, bad in enumerate(mistakes))
    results, done = plain_pytest(tmp_path, [], source + "def test_healthy(): pass\n")
    assert done.returncode == 1
    assert results.pop("test_healthy") == ("passed", None)
    for (outcome, message), words in zip(results.values(), mistakes.values(), strict=True):
        assert outcome == "error"
        assert words in message


def test_it_imports_nothing_for_unmarked_tests(tmp_path):
    source = """
def test_imports():
    loaded = {name for name in sys.modules if name.startswith(("gpumatrix", "pynvml"))}
    assert loaded == {"gpumatrix", "gpumatrix.marker"}
"""
    assert plain_pytest(tmp_path, ["L4"], source)[0] == {"test_imports": ("passed", None)}
