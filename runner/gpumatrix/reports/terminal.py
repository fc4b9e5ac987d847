"""Lays out the summary that ends a run, for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpumatrix.reports.escaping import one_line, openable, pasteable, plain
from gpumatrix.reports.files import PAGE
from gpumatrix.reports.grid import legend, render_grid
from gpumatrix.reports.listings import listings
from gpumatrix.reports.summary import Item, Limits, Mention, Section, summary_sections, verbosity
from gpumatrix.reports.wording import Tone, describe_run, paint, verdict_sentence
from gpumatrix.verdict.model import RunStatus, Verdict

_LIMITS = Limits(items=8, tests=20, examples=2, tracebacks=3, excerpt_lines=8, quoted_lines=240)
_NARROWEST = 40
_VERDICT_TONES = {RunStatus.PASSED: Tone.GOOD, RunStatus.FAILED: Tone.BAD, RunStatus.INCOMPLETE: Tone.WARNING}


def render_summary(verdict: Verdict, *, width: int, colour: bool, out: Path | None = None) -> str:
    """Inert text with no final newline. `out` is the report folder, in which logs lie; the page has none."""
    layout = _Layout(max(width, _NARROWEST), colour, out)
    blocks = []
    if verbosity(verdict) >= 0 or sum(bool(cell.counts) for cell in verdict.cells) != 1:  # or the last line says it
        blocks += [render_grid(verdict, width=layout.width, colour=colour)]
        blocks += ["\n".join(layout.wrapped(legend(verdict), ""))]
    blocks += ["\n".join(layout.section(section)) for section in summary_sections(verdict, _LIMITS)]
    for title, lines in listings(verdict).items() if out else ():
        blocks.append("\n".join([layout.line(title, Tone.STRONG), *(layout.line(f"  {line}") for line in lines)]))
    closing = [
        one_line(f"Baseline: {describe_run(verdict.comparison.baseline)}") if verdict.comparison else "",
        layout.line(f"Report: {openable(out / PAGE)}") if out else "",
        layout.line(verdict_sentence(verdict), _VERDICT_TONES[verdict.status]),  # never wrapped, for `tail -1`
    ]
    blocks.append("\n".join(filter(None, closing)))
    return "\n\n".join(filter(None, blocks))


@dataclass(frozen=True)
class _Layout:
    width: int
    colour: bool
    out: Path | None

    def line(self, text: str, tone: Tone | None = None) -> str:
        return paint(plain(text), tone, self.colour)

    def wrapped(self, text: str, indent: str, hanging: str | None = None) -> list[str]:
        lines = textwrap.wrap(
            text, self.width, initial_indent=indent, subsequent_indent=hanging or indent, break_on_hyphens=False
        )
        return [plain(line) for line in lines]

    def section(self, section: Section) -> Iterator[str]:
        yield self.line(section.title, Tone.STRONG)
        spaced = any(item.excerpt or any(test.repro for test in item.tests) for item in section.items)
        for index, item in enumerate(section.items):
            if spaced and index:
                yield ""
            yield from self.item(item)
        if section.more_items:
            if spaced:
                yield ""
            yield f"  ... and {section.more_items:,} more like these, in report.json"

    def item(self, item: Item) -> Iterator[str]:
        head = " ".join(filter(None, (item.label, one_line(item.where))))
        message = list(item.message)
        if head and len(message) == 1 and len(f"  {head}: {message[0]}") <= self.width:
            head += f": {message.pop()}"
        for line in self.wrapped(head, "  ", "      "):
            yield line.replace(item.label, paint(item.label, item.tone, self.colour), 1)
        indent = "    " if head else "  "
        for line in message:
            yield from self.wrapped(line, indent, None if head else "    ")
        for line in item.excerpt:
            yield self.line(f"{indent}| {line}".rstrip(), Tone.BAD if line.startswith("E ") else None)
        if item.advice:
            yield from self.wrapped(f"Advice: {one_line(item.advice, 1000)}", indent)
        if item.command:
            yield self.line(f"{indent}  {pasteable(item.command)}", Tone.STRONG)
        for mention in item.tests:
            yield from self.mention(mention, indent)
        if item.more_tests:
            yield f"{indent}... and {item.more_tests:,} more"

    def mention(self, mention: Mention, indent: str) -> Iterator[str]:
        """Ids, paths and commands are never wrapped, so that they can be searched for and copied."""
        test = one_line(mention.test)
        aside = ", ".join(filter(None, (one_line(mention.where), mention.note)))
        if not aside:
            yield self.line(indent + test)
        elif len(together := f"{indent}{test}  ({aside})") <= self.width:
            yield self.line(together)
        else:
            yield self.line(indent + test)
            yield from self.wrapped(f"({aside})", indent + "  ")
        yield from self.wrapped(one_line(mention.details, 700), indent + "  ")
        if mention.log:
            yield self.line(f"{indent}  log: {openable(self.out / mention.log if self.out else Path(mention.log))}")
        for command in filter(None, (mention.repro, mention.bisect)):
            yield self.line(f"{indent}  {pasteable(command)}", Tone.STRONG)
