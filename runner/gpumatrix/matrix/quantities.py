"""Parses durations and sizes as people write them."""

from __future__ import annotations

import re

DURATION_FORM = "a duration such as 90, 90s, 10m or 1h30m"
SIZE_FORM = "a size with a unit, such as 512MB, 80GB or 16GiB"

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}"
_AMOUNT = re.compile(rf"({_NUMBER})\s*([a-z]*)\s*")
_SECONDS = {
    unit: seconds
    for seconds, units in {
        0.001: "ms",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86400.0: "d day days",
    }.items()
    for unit in units.split()
}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
# Timers and sleeps overflow on absurd values.
_LONGEST_DAYS = 365
# A smaller number without a unit was meant as GB or MiB, and there is no telling which.
_FEWEST_BARE_BYTES = 2**20


def parse_duration(text: str) -> float:
    """Seconds, above zero. A bare number is in seconds."""
    cleaned = text.strip().lower()
    if re.fullmatch(_NUMBER, cleaned):
        cleaned += "s"
    seconds, position = 0.0, 0
    while (part := _AMOUNT.match(cleaned, position)) and part[2] in _SECONDS:
        seconds += float(part[1]) * _SECONDS[part[2]]
        position = part.end()
    if not cleaned or position < len(cleaned):
        raise ValueError(f'expected {DURATION_FORM}, not "{text}"')
    if not 0 < seconds <= _LONGEST_DAYS * _SECONDS["d"]:
        raise ValueError(f'expected {DURATION_FORM}, above zero and at most {_LONGEST_DAYS}d, not "{text}"')
    return seconds


def parse_bytes(text: str) -> int:
    """Bytes, above zero. GB is decimal and GiB is binary."""
    if amount := _AMOUNT.fullmatch(text.strip().lower()):
        number, unit = float(amount[1]), amount[2]
        if not unit and number >= _FEWEST_BARE_BYTES:
            unit = "b"
        if size := round(number * _BYTES.get(unit, 0)):
            return size
    raise ValueError(f'expected {SIZE_FORM}, not "{text}"')


def format_bytes(size: int) -> str:
    """The size in the unit that it was most likely written in."""
    for unit in ("TB", "TiB", "GB", "GiB", "MB", "MiB"):
        scale = _BYTES[unit.lower()]
        if size >= scale and size * 100 % scale == 0:
            return f"{size / scale:g} {unit}"
    return f"{size / _BYTES['gb']:.3g} GB"
