"""Progress on a terminal: a line for a build and a bar for each running cell, under the lines that stay."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TextIO, cast

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from gpumatrix.events.types import RED
from gpumatrix.reports.escaping import one_line, plain
from gpumatrix.reports.progress import CellProgress, ImageProgress, LineDisplay
from gpumatrix.reports.stream import SafeStream
from gpumatrix.reports.wording import Tone, duration

_STYLES = {Tone.GOOD: "green", Tone.BAD: "red", Tone.WARNING: "yellow", Tone.QUIET: "dim", Tone.STRONG: "bold"}
_TESTS_PER_CELL = 4


class BarDisplay(LineDisplay):
    interval: float = 0.1

    def __init__(self, stream: SafeStream, colour: bool) -> None:
        super().__init__(stream)
        self._console = Console(
            file=cast(TextIO, stream),
            force_terminal=True,
            force_interactive=True,
            color_system="standard" if colour else None,
            no_color=not colour,
            _environ={},  # the caller has read the environment
        )
        self._live: Live | None = None

    def print(self, text: str, tone: Tone | None = None) -> None:
        self._console.print(Text(plain(text), _STYLES[tone] if tone else ""), soft_wrap=True)

    def print_output(self, heading: str | None, text: str) -> None:
        self.close()  # rich is too slow for so much; the bars return at the next tick
        super().print_output(heading, text)

    def announce(self, text: str) -> None:
        """The bars say it."""

    def build_started(self, build: ImageProgress) -> None:
        """Its line says it."""

    def build_succeeded(self, build: ImageProgress, now: float) -> None:
        self.close()
        self.print(build.line(f"prepared the image in {duration(now - build.started)}"))

    def build_failed(self, build: ImageProgress) -> None:
        self.close()
        super().build_failed(build)

    def show(self, cells: Sequence[CellProgress], build: ImageProgress | None, now: float) -> None:
        if not cells and build is None:
            self.close()
            return
        self._console.size = self._stream.size()
        if self._live is None:  # a new one each time: a restarted Live erases lines that are no longer its own
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()
        self._live.update(Group(*self._rows(cells, build, now)), refresh=True)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _rows(self, cells: Sequence[CellProgress], build: ImageProgress | None, now: float) -> Iterator[RenderableType]:
        width, height = self._console.size
        if build is not None:
            doing = f" preparing the image  {duration(now - build.started)}  "
            yield _row((build.label, "bold"), (doing, ""), (build.latest(width), "dim"))
        if not cells:
            return
        label_width = min(max(len(cell.label) for cell in cells), max(width // 3, 8))
        tests_each = max(0, min(_TESTS_PER_CELL, (height - 3) // len(cells) - 1))
        for cell in cells:
            yield _row(
                (one_line(cell.label, label_width).ljust(label_width) + " ", "bold"),
                *self._bar(cell, min(20, width // 6)),
                (f" {cell.fraction()}  {duration(now - cell.started)}  {cell.summary()}", ""),
            )
            for started, test in cell.longest_running(tests_each):
                yield _row((f"  {duration(now - started):>6}  {one_line(test, max(width - 10, 8))}", "dim"))

    def _bar(self, cell: CellProgress, width: int) -> list[tuple[str, str]]:
        # rich's own bar draws no track without colour.
        full, empty = "#." if self._console.options.ascii_only else "\N{FULL BLOCK}\N{LIGHT SHADE}"
        filled = min(width, width * cell.done() // cell.total) if cell.total else 0
        return [(full * filled, "green" if RED.isdisjoint(cell.counts) else "red"), (empty * (width - filled), "dim")]


def _row(*parts: tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="crop")
