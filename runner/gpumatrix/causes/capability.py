"""Finds the compute capability that a `wrong-arch` message asks for."""

from __future__ import annotations

import re
from functools import cache

_FAMILIES = {"volta": "7.0", "turing": "7.5", "ampere": "8.0", "ada": "8.9", "hopper": "9.0", "blackwell": "10.0"}
_NUMBER = r"(?:sm_?|compute_)?\(?(?:1?\d(?:\.|, ?)[\dx]|[3-9]\d|1[0-2]\d)[af]?(?![\da-z]|\.\d| [gm]i?b)"
_VALUE = rf"(?:{_NUMBER}|(?:{'|'.join(_FAMILIES)})\b)"
_FILLER = (
    r"(?:(?:an?|the|nvidia|cuda(?! ?[\d>])|gpus?|devices?|with|of|on|for|is|at least|min(?:imum)?|compute|"
    r"capabilit(?:y|ies)|arch(?:itectures?|s)?|\.?target|version|sm|cc)\b[ :]{0,3}|[>=]{1,2} ?|['\[]){0,10}"
)
# The words before the needed value, surest first. None of them introduces the GPU's own capability.
_LEADS = (
    r"min(?:imum)?(?: required| cuda| compute){0,2}[ _]capability(?: supported by this library)?:? ",
    r"supports cuda capabilities ",
    r"(?:requires?|required:?|needs?|must be|must have) ",
    r"only (?:support(?:s|ed)?|available|works?|runs?) ",
    r"(?:supported|available) only ",
    r"(?:built|compiled) (?:only )?for ",
    r"(?:capability|arch|sm) ?(?:<|>=) ?",
)


@cache
def _patterns() -> list[re.Pattern[str]]:
    return [re.compile(rf"{lead}{_FILLER}({_VALUE}(?:[ ,]{{1,2}}(?=sm_){_NUMBER}){{0,20}})") for lead in _LEADS]


def needed_capability(text: str) -> str | None:
    """What the code needs or was built for, as '9.0', or as '8.0, 9.0' for a list. None if the text does not say."""
    lowered = text.lower()
    for pattern in _patterns():
        if match := pattern.search(lowered):
            return ", ".join(dict.fromkeys(_dotted(value) for value in re.findall(_VALUE, match[1])))
    return None


def _dotted(value: str) -> str:
    if value in _FAMILIES:
        return _FAMILIES[value]
    major, *minor = re.findall(r"\d+", value)
    if minor:
        return f"{major}.{minor[0]}"
    return f"{major}.0" if int(major) <= 12 else f"{major[:-1]}.{major[-1]}"
