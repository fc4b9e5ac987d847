"""The manual's sessions print what it shows, its other examples load, and its links lead somewhere."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import yaml

from gpumatrix.cli.parser import flags_by_command, parse
from gpumatrix.matrix.load import load_matrix
from gpumatrix.planning.command_lines import calls_in
from gpumatrix.planning.pytest_options import OPTIONS
from support.pages import PAGES, ROOT, blocks, prose

DOCS = ROOT / "docs"
START = DOCS / "start.md"
SUITE = {
    "kernels/test_softmax.py": """
        @pytest.mark.parametrize("dtype", ["fp16", "bf16"])
        def test_softmax(dtype): stub_gpu.allocate(100)
        def test_rope():
            error = 0.031
            assert error < 0.01
    """,
    "models/test_llama.py": """
        @pytest.mark.parametrize("batch", [1, 8, 16, 32])
        def test_generate(batch): os.environ["GPUMATRIX_TARGET"] == "cpu" or stub_gpu.allocate(100)
    """,
    "distributed/test_nccl.py": "def test_all_reduce(): pass",
}


def page_name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def sample(project):
    """The manual's sample project as the first page leaves it, on a machine with one H100."""
    project.with_gpus("H100")
    project.env["PYTEST_PLUGINS"] = "pytest_cov.plugin"
    for path in ("requirements.txt", "tests/requirements.txt"):
        project.write(path, "")
    for path, text in SUITE.items():
        project.suite(text, f"tests/{path}")
    project.write("matrix.yaml", blocks(START, kind="yaml")[-1].text)
    return project


def follow(project, command):
    """With no image to build: the packaging tests do that."""
    return project.paste(re.sub(r"^gpumatrix (run|plan|doctor|submit)", r"\g<0> --python python", command))


def as_pattern(shown):
    """`...` stands for anything. Spacing may vary, and so may times, dates and digests."""
    varying = r"\d+\.\ds\b|\d{4}-\d\d-\d\d|\b[0-9a-f]{8}\b|-{4,}"
    pieces = [r"\S+".join(map(re.escape, re.split(varying, word))) for word in shown.split()]
    return r"\s+".join(pieces).replace(re.escape("..."), ".*?").replace(r"\s+.*?\s+", r"\s.*?")


@pytest.mark.parametrize("page", sorted({block.page for block in blocks(kind="console")}), ids=page_name)
def test_each_session_prints_what_its_page_shows(sample, page):
    matrix = sample.root / "matrix.yaml"
    if page == START:
        matrix.unlink()
        (sample.root / "tests/requirements.txt").unlink()
    for block in blocks(page):
        if block.kind == "yaml" and block.file != matrix.name:
            sample.write(block.file, block.text)
        elif block.kind == "yaml":
            matrix.write_text(yaml.safe_dump(yaml.safe_load(matrix.read_text()) | yaml.safe_load(block.text)))
        for command, shown in block.session if block.kind == "console" else ():
            finished = follow(sample, command)
            assert re.search(as_pattern(shown), finished.output + "\n", re.DOTALL), f"{block}: {command}\n{finished}"
            assert finished.code == 0 or re.search("^(Failed|Incomplete): ", finished.output, re.MULTILINE), finished


def test_the_readmes_matrix_and_commands(sample):
    page = blocks(PAGES[0])
    matrix = next(block for block in page if block.kind == "yaml")
    commands = next(block for block in page if block.kind == "sh" and block.line > matrix.line)
    sample.write("matrix.yaml", matrix.text)
    sample.suite("def test_softmax(): pass\ndef test_rope(): pass", "tests/kernels/test_softmax.py")
    # The merge lacks Ada, and Hopper's second shard.
    assert [follow(sample, line).code for line in commands.commands] == [0, 0, 3]


def completed(example, folder):
    """The example, with the keys and files that it takes for granted."""
    keys = yaml.safe_load(example)
    text = example
    for name in re.findall(r"\b(?:requirements|dockerfile|file): *\[?([\w./, -]+)", example):
        for path in (folder / word for word in name.replace(",", " ").split() if "." in word or "Docker" in word):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    for name in [".", *re.findall(r"\b(?:context|path|install): *([\w./-]+)", example)]:
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "pyproject.toml").touch()
    named = [name for item in keys.get("waivers", ()) for name in re.findall(r"[\w-]+", str(item.get("groups", "")))]
    usual = {
        "version": 1,
        "targets": {name: {"gpu": name} for name in ("ada", "hopper", "blackwell")} | {"cpu": {"gpu": "none"}},
        "groups": {name: {"tests": "tests"} for name in ("unit", *named)},
    }
    text += "".join(yaml.safe_dump({key: value}) for key, value in usual.items() if key not in keys)
    (folder / "matrix.yaml").write_text(text, encoding="utf-8")
    return folder / "matrix.yaml"


@pytest.mark.parametrize("block", blocks(kind="yaml"), ids=str)
def test_each_matrix_loads(block, tmp_path):
    assert yaml.safe_load(block.text)
    if block.file.endswith("matrix.yaml"):
        assert load_matrix(completed(block.text, tmp_path)).groups


@pytest.mark.parametrize("block", blocks(kind="sh"), ids=str)
def test_each_command_is_understood(block):
    calls = calls_in(block.text)
    assert calls
    for call in calls:
        if call.words[:1] == ("gpumatrix",) and not {"--help", "--version"} & {*call.words}:
            parse(call.words[1:])
        for word in call.words:
            if re.match(r"(\./nox|\.ci/|benchmarks/|tests/runner/|examples/)", word):
                assert any(ROOT.glob(word.partition("::")[0])), f"{word} is not in the repository"


def test_the_nox_commands_choose_sessions(sample):
    (noxfile,) = {block.text for block in blocks(kind="python") if "gpumatrix.nox.sessions()" in block.text}
    sample.write("noxfile.py", noxfile)
    lines = [call.words for block in blocks(DOCS / "guides/choose.md", kind="sh") for call in calls_in(block.text)]
    chosen = [sample.paste(shlex.join(["nox", "--list", *words[1:]])) for words in lines if words[:1] == ("nox",)]
    assert chosen
    assert all(finished.code == 0 and "\n* " in finished.output for finished in chosen), chosen


def test_python_examples_are_python():
    assert all(ast.parse(block.text).body for block in blocks(kind="python"))


def test_commands_in_the_text_exist():
    flags = flags_by_command()
    spans = [(page, span) for page in PAGES for span in re.findall(r"`gpumatrix ([a-z][^`]*)`", prose(page))]
    assert spans
    for page, span in spans:
        command, *words = span.partition(" -- ")[0].split()
        assert command in flags, f"{page.name}: {span}"
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= {*flags[command], *OPTIONS}, span


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page: Path):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / file if file else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
