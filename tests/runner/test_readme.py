"""The README's example works as it is written, and the docs' links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_matrix_and_commands(project):
    text = PAGES[0].read_text(encoding="utf-8").partition("## In your project")[2]
    matrix, commands = (re.search(rf"```{kind}\n(.*?)```", text, re.DOTALL)[1] for kind in ("yaml", "sh"))
    project.with_gpus("H100")
    project.write("matrix.yaml", matrix)
    project.write("tests/requirements.txt", "")
    for folder in ("models", "kernels"):
        project.suite("def test_a(): pass\ndef test_b(): pass", f"tests/{folder}/test_{folder}.py")
    codes = []
    for _, command, *flags in (shlex.split(line, comments=True) for line in commands.splitlines()):
        codes.append(project.call(command, *flags, *["--python", "python"] * (command == "run")).code)
    assert codes == [0, 0, 3]  # the merge lacks Ada, and Hopper's second shard


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text("utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
