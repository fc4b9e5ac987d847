"""The manual's walks run as they are written, its other examples load, and its links lead somewhere."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import yaml

from gpumatrix.cli.parser import flags_by_command, parse
from gpumatrix.matrix.load import load_matrix
from gpumatrix.planning.command_lines import calls_in
from support.pages import PAGES, ROOT, blocks, prose

DOCS = ROOT / "docs"


@pytest.fixture
def reader(project):
    """A project on a machine with one H100, where `gpumatrix` builds nothing: the packaging tests do that."""
    project.with_gpus("H100")
    for name in ("requirements.txt", "tests/requirements.txt"):
        project.write(name, "")
    for folder in ("models", "kernels", "distributed"):
        project.suite("def test_softmax(): pass\ndef test_b(): pass", f"tests/{folder}/test_{folder}.py")
    return project


def follow(project, command):
    if not calls_in(command):
        return project.paste(command)
    words = calls_in(command)[0].words
    if words[0] == "nox":
        command = "nox -- --python python"
    elif words[1] in ("run", "plan", "doctor"):
        command = command.replace(f"gpumatrix {words[1]}", f"gpumatrix {words[1]} --python python")
    return project.paste(command)


def test_the_readmes_matrix_and_commands(reader):
    page = blocks(PAGES[0])
    matrix = next(block for block in page if block.kind == "yaml")
    commands = next(block for block in page if block.kind == "sh" and block.line > matrix.line)
    reader.write("matrix.yaml", matrix.text)
    # The merge lacks Ada, and Hopper's second shard.
    assert [follow(reader, line).code for line in commands.commands] == [0, 0, 3]


def test_the_tutorial(reader):
    matrix = reader.root / "matrix.yaml"
    matrix.unlink()
    (reader.root / "tests/requirements.txt").unlink()
    reader.suite("def test_slip(): assert Path('mended').exists()", "tests/kernels/test_slip.py")
    first, second, added = blocks(DOCS / "tutorial.md", kind="yaml")
    red = []
    for block in blocks(DOCS / "tutorial.md")[1:]:  # the first installs gpumatrix
        if block == first:
            assert yaml.safe_load(matrix.read_text()) == yaml.safe_load(block.text)
        elif block == second:
            matrix.write_text(block.text)
        elif block == added:
            matrix.write_text(f"{second.text}\n{added.text}")
        for line in block.commands if block.kind == "sh" else ():
            if (finished := follow(reader, line)).code:
                red.append((line, finished.code))
                assert (finished.out / "report.html").exists(), finished
                reader.write("mended", "")
    assert red == [("gpumatrix run", 1)]
    assert "jobs" in yaml.safe_load((reader.root / ".github/workflows/gpumatrix.yml").read_text())


def test_the_import(reader):
    pipeline, commands, shown = blocks(DOCS / "importing.md")
    reader.write(pipeline.file, pipeline.text)
    for line in commands.commands:
        assert (finished := follow(reader, line)).code == 0, finished
    written = yaml.safe_load((reader.root / "matrix.yaml").read_text())
    assert yaml.safe_load(shown.text).items() <= written.items()
    assert "--target h100 --group attention" in (reader.root / "generated.yml").read_text()


def completed(example, folder):
    """The example, with the keys and files that it takes for granted."""
    keys = yaml.safe_load(example)
    text = example
    for name in re.findall(r"\b(?:requirements|dockerfile): *\[?([\w./, -]+)", example):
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


def test_the_nox_commands_choose_sessions(reader):
    reader.matrix({"groups": {"dcp": {"tests": "tests"}}})
    (noxfile,) = {block.text for block in blocks(kind="python") if "gpumatrix.nox.sessions()" in block.text}
    reader.write("noxfile.py", noxfile)
    lines = [call.words for block in blocks(DOCS / "commands.md", kind="sh") for call in calls_in(block.text)]
    chosen = [reader.paste(shlex.join(["nox", "--list", *words[1:]])) for words in lines if words[:1] == ("nox",)]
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
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= {*flags[command]}, span


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page: Path):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / file if file else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
