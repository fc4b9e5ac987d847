"""report.md, for a job summary or a pull request's comment."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from gpumatrix.reports.escaping import one_line, pasteable, plain
from gpumatrix.reports.grid import Square, columns, legend
from gpumatrix.reports.summary import Item, Limits, Mention, Section, summary_sections
from gpumatrix.reports.wording import describe_run, verdict_sentence
from gpumatrix.verdict.model import CellStatus, Verdict

MAX_BYTES = 65_000  # a GitHub comment holds 65,536 characters; job summaries and annotations hold 1 MiB

_LIMITS = Limits(items=30, tests=50, examples=5, tracebacks=10, excerpt_lines=20, quoted_lines=200, heeds_quiet=False)
_LONGEST_REPRO = 2000
_CUT = "\n\n_Cut to fit. The rest is in `report.json`._\n"
_MARKS = {
    CellStatus.PASSED: "\N{WHITE HEAVY CHECK MARK} passed",
    CellStatus.FAILED: "\N{CROSS MARK} **failed**",
    CellStatus.INCOMPLETE: "\N{WARNING SIGN}\N{VARIATION SELECTOR-16} **incomplete**",
    CellStatus.UNAVAILABLE: "_unavailable_",
    CellStatus.DESELECTED: "_deselected_",
}


def render_markdown(verdict: Verdict) -> str:
    head = f"## {verdict_sentence(verdict, _code)}\n"
    if verdict.commit:
        head += f"\nCommit {_code(verdict.commit)}\n"
    if verdict.comparison:
        head += f"\nBaseline: {_code(describe_run(verdict.comparison.baseline))}\n"
    parts = [[head], list(_grid(verdict)), *(list(_section(section)) for section in summary_sections(verdict, _LIMITS))]
    return "".join(_fitted([[plain(block) for block in part] for part in parts]))


def _fitted(parts: Sequence[Sequence[str]]) -> list[str]:
    """Small parts stay whole, and large ones share what is left, losing whole blocks from their end."""
    sizes = [[len(block.encode()) for block in part] for part in parts]
    texts = [""] * len(parts)
    left = MAX_BYTES
    for done, index in enumerate(sorted(range(len(parts)), key=lambda index: sum(sizes[index]))):
        share = left // (len(parts) - done) - len(_CUT)
        kept = sum(size <= share for size in accumulate(sizes[index]))
        texts[index] = "".join(parts[index][:kept]) + (_CUT if kept < len(parts[index]) else "")
        left -= len(texts[index].encode())
    return texts


def _grid(verdict: Verdict) -> Iterator[str]:
    every = columns(verdict)
    if not every:
        return
    headers = ["<br>".join(_code(name) for name in (column.target, column.gpus) if name) for column in every]
    yield "\n" + _row(["Group", *headers]) + _row([":--"] * (len(every) + 1))
    for index, group in enumerate(verdict.groups):
        yield _row([_code(group), *(_square(column.squares[index]) for column in every)])
    if note := legend(verdict):
        yield f"\n{note}\n"


def _row(texts: Sequence[str]) -> str:
    return "| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |\n"


def _square(square: Square | None) -> str:
    if square is None:
        return "-"
    lines = (f"{_MARKS[square.status]} {square.time}".strip(), ", ".join(square.counts), _code(square.gpus))
    return "<br>".join(filter(None, lines))


def _section(section: Section) -> Iterator[str]:
    yield f"\n### {section.title}\n"
    for item in section.items:
        yield from _item(item)
    if section.more_items:
        yield f"\nAnd {section.more_items:,} more, in `report.json`.\n"


def _item(item: Item) -> Iterator[str]:
    head = " ".join(filter(None, (item.label and f"**{_prose(item.label)}**", _code(item.where))))
    if len(item.message) == 1:
        yield f"\n{head}{': ' if head else ''}{_code(item.message[0], 500)}\n"
    else:
        yield (f"\n{head}\n" if head else "") + _fence(item.message)
    if item.advice:
        yield f"\nAdvice: {_prose(item.advice)}\n"
    if item.command and len(item.command) <= _LONGEST_REPRO:
        yield _fence([pasteable(item.command)], "sh")
    if item.excerpt:
        yield f"\n<details><summary>Details</summary>\n{_fence(item.excerpt)}\n</details>\n"
    for index, mention in enumerate(item.tests):
        yield ("" if index else "\n") + _mention(mention)
    if item.more_tests:
        yield f"- and {item.more_tests:,} more\n"


def _mention(mention: Mention) -> str:
    log = mention.log and f"log {_code(mention.log)}"
    asides = (_code(mention.where), mention.note, _code(mention.details, 700), log)
    aside = ", ".join(filter(None, asides))
    text = f"- {_code(mention.test)}" + (f" ({aside})\n" if aside else "\n")
    if len(mention.repro) > _LONGEST_REPRO:
        return text + "  Its long repro command is in `report.json`.\n"
    commands = [pasteable(command) for command in (mention.repro, mention.bisect) if command]
    return text + _fence(commands, "sh", "  ").removeprefix("\n")


def _code(text: str, limit: int = 300) -> str:
    """Only code is safe from what forges add to Markdown: mentions, references, emoji and links."""
    text = one_line(text, limit)
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else text and f"`{text}`"


def _fence(lines: Sequence[str], language: str = "text", indent: str = "") -> str:
    ticks = _ticks("\n".join(lines), 3)
    return "\n" + "".join(f"{indent}{line}\n" for line in (ticks + language, *lines, ticks)) if lines else ""


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _prose(text: str) -> str:
    """For gpumatrix's own sentences, in which backticks mark code."""
    pieces = one_line(text, 1000).split("`")
    return "".join(
        _code(piece) if index % 2 else re.sub(r"[\\*_<>\[\]&~$]", r"\\\g<0>", piece)
        for index, piece in enumerate(pieces)
    )
