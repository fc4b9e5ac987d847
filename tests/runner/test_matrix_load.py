import re
from datetime import date
from pathlib import Path

import pytest

from gpumatrix.errors import UsageError
from gpumatrix.matrix.gpu_spec import GpuSpec
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.load import find_matrix, load_matrix
from gpumatrix.matrix.model import CausePattern, Entry, Group, Mount, Waiver
from gpumatrix.matrix.schema import schema
from support.matrices import load_text, matrix_text

REFERENCE = Path(__file__).parents[2] / "docs/reference/matrix.md"
SAMPLE = """\
version: 1
image:
  cuda: 13.0
  requirements: my tests/requirements.txt
targets:
  ada: {gpu: Ada}
  big: {gpu: {capability: ">=9.0", memory: 80 GB, name: "*H200*", mig: no}, image: {cuda: "12.8.1"}}
  cpu: {gpu: none}
defaults: {timeout: 2 min}
groups:
  language: {tests: my tests/language, shards: 2, workers: auto}
  dcp:
    tests:
      - tests/dcp
    targets: [big, cpu]
waivers:
  - {test: "a.py::*", targets: ada, reason: "déjà vu", until: 2027-03-01}
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "my tests").mkdir()
    for name in ("my tests/requirements.txt", "tests-requirements.txt", "Dockerfile", "r.txt"):
        (tmp_path / name).touch()
    return tmp_path


def group_of(folder, group, top=""):
    return load_text(folder, matrix_text(group, top=top)).groups["g"]


def test_a_whole_matrix(project):
    matrix = load_text(project, SAMPLE)
    requirements = (project / "my tests/requirements.txt",)
    assert matrix.targets["ada"].gpu == GpuSpec(((8, 9),))
    assert matrix.targets["big"].gpu == GpuSpec((), ((">=", (9, 0)),), ((">=", 80 * 10**9),), "*H200*", False)
    assert matrix.targets["cpu"].gpu is None
    assert matrix.groups["language"].targets == ("ada", "big", "cpu")
    assert (matrix.groups["language"].shards, matrix.groups["language"].workers) == (2, "auto")
    assert matrix.groups["dcp"] == Group(
        name="dcp",
        targets=("big", "cpu"),
        images={
            "big": ImageSpec("12.8.1", flavor="runtime", requirements=requirements),
            "cpu": ImageSpec("13.0.3", flavor="runtime", requirements=requirements),
        },
        entries=(Entry(None, ("tests/dcp",)),),
        timeout=120,
    )
    assert matrix.waivers == (Waiver("a.py::*", "déjà vu", date(2027, 3, 1), ("ada",)),)


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        SAMPLE.encode("utf-16-be"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("  ", "\xa0\xa0").replace("version: ", "version:\xa0"),
        f"---\n{SAMPLE}---\n",
        SAMPLE.rstrip(),
    ],
    ids=["bom", "utf-16", "utf-16-bare", "cr", "no-break-spaces", "separators", "no-last-newline"],
)
def test_however_it_was_saved(project, saved):
    assert load_text(project, saved) == load_text(project, SAMPLE)


def test_a_legacy_encoding_is_not_guessed(project):
    line = SAMPLE[: SAMPLE.index("é")].count("\n") + 1
    with pytest.raises(UsageError, match=rf"matrix.yaml:{line}: the file is not valid UTF-8 text; save it as UTF-8"):
        load_text(project, SAMPLE.encode("cp1252"))


def test_anchors_and_merge_keys(tmp_path):
    text = "x-a: &a {tests: a, shards: 2}\nx-b: &b {shards: 3, gpus: 4, retries: 5}\n"
    group = load_text(tmp_path, text + matrix_text("retries: 0, <<: [*a, *b]")).groups["g"]
    assert (group.entries[0].tests, group.shards, group.gpus, group.retries) == (("a",), 2, 4, 0)


def test_env_values_stay_as_written(tmp_path):
    env = group_of(tmp_path, "tests: t, env: {A: 1, B: true, C: 0.10, D: no, E: $HOME, F: , G: null, on: ' 010'}").env
    assert env == {"A": "1", "B": "true", "C": "0.10", "D": "no", "E": "$HOME", "F": "", "G": "null", "on": " 010"}


@pytest.mark.parametrize(
    ("written", "args"),
    [
        ("""'-k "a or b" -o x=$Y #1'""", ("-k", "a or b", "-o", "x=$Y", "#1")),
        ("[-k, a or b, --tol, 0.10, -m, '']", ("-k", "a or b", "--tol", "0.10", "-m", "")),
        (r'"--pyargs \\\n pkg"', ("--pyargs", "pkg")),
    ],
)
def test_args_alone(tmp_path, written, args):
    assert group_of(tmp_path, f"args: {written}").entries == (Entry(None, args=args),)


def test_entries_take_in_the_groups_settings(tmp_path):
    tests = "[a, {name: x, tests: 'b.py::t[1]', args: -v, env: {B: 3}, workdir: ./in/}, 'c*.py', {name: y, args: -x}]"
    group = group_of(tmp_path, f"tests: {tests}, args: -q, env: {{B: 2}}, workdir: w", "defaults: {env: {A: 1, B: 1}}")
    assert group.entries == (
        Entry(None, ("a", "c*.py"), ("-q",), {"A": "1", "B": "2"}, "w"),
        Entry("x", ("b.py::t[1]",), ("-q", "-v"), {"A": "1", "B": "3"}, "in"),
        Entry("y", (), ("-q", "-x"), {"A": "1", "B": "2"}, "w"),
    )


def test_commands_ignore_pytest_defaults(tmp_path):
    defaults = "defaults: {tests: t, args: -q, shards: 4, workers: auto, timeout: 1m, time_limit: 1h, setup: make}"
    group = group_of(tmp_path, "commands: 'true'", defaults)
    assert group == Group(
        "g", {"t": ImageSpec()}, targets=("t",), commands=("true",), setup=("make",), timeout=None, time_limit=3600
    )
    assert group_of(tmp_path, "commands: [a, a], timeout: 5", defaults).timeout == 5


def test_a_group_chooses_what_it_runs_over_defaults(tmp_path):
    defaults = "defaults: {commands: make, time_limit: 1h, memory_limit: 2GiB}"
    group = group_of(tmp_path, "tests: t, time_limit: none", defaults)
    assert (group.commands, group.time_limit, group.memory_limit) == ((), None, 2**31)
    assert group_of(tmp_path, "", defaults).commands == ("make",)


BUILT = "cuda: 12.8, flavor: devel, apt: git curl, network: host"


@pytest.mark.parametrize(
    ("top", "override", "expected"),
    [
        (BUILT, "cuda: 12.10.0", {"cuda": "12.10.0", "flavor": "devel", "apt": ("git", "curl"), "network": "host"}),
        (BUILT, "name: n", {"name": "n", "network": "host"}),
        (BUILT, "base: b", {"base": "b", "apt": ("git", "curl"), "network": "host"}),
        (BUILT, "dockerfile: Dockerfile", {"cuda": "12.8.1", "dockerfile": "Dockerfile", "network": "host"}),
        ("requirements: r.txt", "name: n", {"name": "n", "requirements": ("r.txt",)}),
        ("dockerfile: Dockerfile, context: .", "base: b", {"base": "b"}),
        ("dockerfile: Dockerfile, context: .", "dockerfile: null", {}),
        ("name: n", "run: make", {"base": "n", "run": ("make",)}),
        ("name: n", "cuda: 13.2", {"cuda": "13.2.1"}),
        ("base: b", "cuda: 12.8", {"base": "b", "cuda": "12.8.1"}),
        ("base: b", "base: null, flavor: devel", {"flavor": "devel"}),
        ("cuda: 12.4", "name: n, cuda: 12.4", {"name": "n", "cuda": "12.4.1"}),
    ],
)
def test_image_overrides(project, top, override, expected):
    expected = dict(expected)
    if "dockerfile" in expected:
        expected["dockerfile"] = project / expected["dockerfile"]
    expected["requirements"] = tuple(project / name for name in expected.get("requirements", ()))
    top, override = f"image: {{{top}}}", f"image: {{{override}}}"
    by_target = load_text(project, matrix_text(target=f"gpu: blackwell, {override}", top=top))
    assert by_target.targets["t"].image == by_target.groups["g"].images["t"] == ImageSpec(**expected)
    assert group_of(project, f"tests: t, {override}", top).images["t"] == ImageSpec(**expected)


def test_default_images_merge_key_by_key(tmp_path):
    group = group_of(tmp_path, "tests: t, image: {apt: git}", "defaults: {image: {apt: curl, flavor: devel}}")
    assert group.images["t"] == ImageSpec(flavor="devel", apt=("git",))


def test_mounts_caches_and_causes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    top = """
runtime: Docker
mount: false
mounts: ["~/my data:/data/:ro", "w:/w", {source: "a:b", destination: /c, read_only: yes}]
caches: [/var/cache/x, ~/.cache/y]
causes: {cause: licence, pattern: 'no \\w+ left ', advice: Wait., transient: true}
"""
    matrix = load_text(tmp_path, matrix_text(top=top))
    assert (matrix.runtime, matrix.mount, matrix.caches) == ("docker", False, ("/var/cache/x", "~/.cache/y"))
    assert matrix.mounts == (
        Mount(Path("/home/me/my data"), "/data", True),
        Mount(tmp_path / "w", "/w"),
        Mount(tmp_path / "a:b", "/c", True),
    )
    assert matrix.causes == (CausePattern("licence", r"no \w+ left ", "Wait.", True),)


def test_finding_the_matrix(project):
    inner = project / "my tests"
    (project / "matrix.yml").touch()
    with pytest.raises(UsageError, match=r"Rename .*matrix\.yml"):
        find_matrix(None, inner)
    (project / "matrix.yaml").touch()
    assert find_matrix(None, inner) == find_matrix(Path(".."), inner) == project / "matrix.yaml"
    assert find_matrix(Path("../matrix.yml"), inner) == project / "matrix.yml"
    with pytest.raises(UsageError, match="There is no matrix at"):
        find_matrix(Path("other.yaml"), inner)
    with pytest.raises(UsageError, match="Cannot read the matrix"):
        load_matrix(inner)


def test_the_reference_has_working_examples_and_every_key(project):
    page = REFERENCE.read_text()
    (project / "tests").mkdir()
    (project / "tests/requirements.txt").touch()
    (project / "pyproject.toml").touch()
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        lacking = [line for line in matrix_text().splitlines() if line.partition(":")[0] + ":" not in example]
        assert load_text(project, "\n".join([example, *lacking])).groups
    for mapping in (schema(), *schema()["definitions"].values()):
        assert [key for key, form in mapping["properties"].items() if form["description"] not in page] == []
        assert [key for key in mapping["properties"] if f"`{key}`" not in page] == []
