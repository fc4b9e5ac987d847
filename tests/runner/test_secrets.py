"""A group sees only its own secrets, and none is shown or stored."""

import base64
import html
import json
import shlex
import subprocess
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.events.secrets import Masker
from support.marks import slow
from support.services import apptainer_env

MINE, THEIRS = "mine/Q4ZEBRA+café 0123", "theirs-OKAPI7-0123456789"
ESCAPES = [
    str,
    quote,
    quote_plus,
    lambda text: quote(quote(text, safe="")),
    lambda text: repr(text)[1:-1],
    lambda text: repr(text.encode())[2:-1],
    lambda text: repr(ascii(text)[1:-1])[1:-1],
    lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    lambda text: shlex.quote(f" {text}")[2:-1],
    html.escape,
]
secrets = st.text(st.sampled_from("abcXYZ019/+=-_.&%\\'\"< \né€😀"), min_size=4, max_size=70).map("K{}Q".format)


def stored(run):
    return run.output + "".join(path.read_text() for path in run.out.rglob("*") if path.is_file())


@pytest.fixture(params=["process", "docker", "apptainer"])
def runtime(request, tmp_path_factory):
    project = request.getfixturevalue("project" if request.param == "process" else "in_docker")
    if request.param == "apptainer":
        project.env |= apptainer_env(project.env["PATH"], tmp_path_factory)
    return project, request.param


def test_a_group_sees_only_its_own_secrets(runtime):
    project, name = runtime
    project.env |= {"MINE": MINE, "THEIRS": THEIRS, "ftp_proxy": THEIRS}  # Apptainer passes proxies on
    look = 'echo "${MINE:+mine}:$THEIRS$ftp_proxy" >> seen'
    groups = {
        "tests": {"tests": "tests", "setup": look, "secrets": "MINE"},
        "commands": {"commands": look},
        "unselected": {"commands": "true", "secrets": ["THEIRS", "ftp_proxy"], "optional": True},
    }
    project.matrix({"runtime": name, "groups": groups})
    project.suite(f"def test_look(): subprocess.run({look!r}, shell=True)")
    run = project.run()
    shell = project.start("shell", "--group", "tests", stdin=subprocess.PIPE)
    shell.communicate(look + "\n")
    assert (run.code, sorted(project.lines("seen"))) == (0, [":", *["mine:"] * 4]), run


def test_no_secret_is_stored_however_a_test_came_by_it_or_prints_it(project):
    project.env |= {"MINE": MINE, "THEIRS": THEIRS}
    groups = {"unit": {"tests": "tests", "secrets": "MINE"}, "other": {"commands": "true", "secrets": "THEIRS"}}
    project.matrix({"groups": groups})
    project.write("token", THEIRS)
    project.suite("""
        import base64, urllib.parse
        mine = os.environ["MINE"]
        def test_url(): assert 0, urllib.parse.urlencode({"key": mine})
        def test_basic_auth(): assert 0, base64.b64encode(f"user:{mine}".encode())
        def test_file(): assert 0, Path("token").read_text()
        def test_kept(): Path(os.environ["GPUMATRIX_ARTIFACTS"], "url").write_text(urllib.parse.quote(mine))
        @pytest.mark.parametrize("value", [mine, b"as bytes " + mine.encode()])
        def test_id(value): assert False
    """)
    run = project.run("--group", "unit")
    assert run.cells["cpu/unit"]["counts"] == {"failed": 5, "passed": 1}, run
    text = stored(run) + project.call("plan", "--json").output
    basic = base64.b64encode(f"user:{MINE}".encode()).decode()[8:20]
    assert [piece for piece in ("Q4ZEBRA", "OKAPI7", basic) if piece in text] == []


def test_a_secret_on_the_command_line_is_not_stored(project):
    project.env["THEIRS"] = THEIRS
    project.matrix(secrets="THEIRS")
    project.suite("@pytest.mark.parametrize('value', [os.environ['THEIRS']])\ndef test_id(value): assert False")
    for arguments in (
        ["--", f"--override-ini=cache_dir=/dev/null/{THEIRS}"],
        ["--", f"tests/test_suite.py::test_id[{THEIRS}]"],
    ):
        run = project.call("run", *arguments, out=".gpumatrix")
        assert (run.code, "OKAPI7" in stored(run)) == (1, False), stored(run)


@pytest.mark.parametrize("command", [["run", "--out", "out"], slow(["build"]), ["doctor", "--build"]], ids=" ".join)
def test_a_build_shows_no_secret(project, command):
    project.env["THEIRS"] = THEIRS
    project.matrix({"image": {"install": {"options": "--no-build-isolation"}}}, secrets="THEIRS")
    project.write("pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n')
    project.write("backend.py", "import os\nraise SystemExit('error: refused ' + os.environ['THEIRS'])")
    project.suite("def test_ok(): pass")
    text = stored(project.call(*command))
    assert ("refused ***" in text, "OKAPI7" in text) == (True, False), text


@settings(deadline=None, max_examples=60)
@given(secrets)
def test_a_secret_is_masked_however_it_is_escaped(secret):
    masker = Masker([secret])
    assert {masker.text(f"[{escape(secret)}]") for escape in ESCAPES} == {"[***]"}


def test_a_secret_is_masked_though_parts_of_it_are_coloured():
    masker = Masker(["token-12345-end"])
    assert masker.text("is token-\x1b[1;36m12345\x1b[0m-end.") == "is ***."
    assert masker.text("\x1b[31mtoken-12345-end\x1b[0m") == "\x1b[31m***\x1b[0m"


@settings(deadline=None, max_examples=40)
@given(secrets, st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]))
def test_a_secret_is_masked_at_any_place_in_base64(secret, encode):
    masker = Masker([secret])
    for before in (b"", b"a", b"a:", b"me:"):
        head, mask, tail = masker.text(encode(before + secret.encode()).decode()).partition("***")
        assert (len(head) <= len(before) + 1, mask, len(tail.replace("\n", "").rstrip("=")) <= 1) == (True, "***", True)


@pytest.mark.parametrize("escape", [str, quote, ascii, lambda text: base64.b64encode(text.encode()).decode()])
def test_both_ends_of_a_shortened_secret_are_masked(escape):
    secret = "firstpart/é" + "0123456789" * 30 + "/é+lastpart"
    masker, text = Masker([secret]), escape(secret).strip("'=")
    for cut in range(9, len(text) - 9):
        head, tail = masker.text(f"[{text[:cut]}...{text[cut:]}]").split("...")
        assert (head, tail.startswith("***"), len(tail) <= 5) == ("[***", True, True), cut
