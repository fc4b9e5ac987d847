"""Reads stored JSON as the records that it should hold, and refuses any other."""

from __future__ import annotations

import functools
import json
from typing import Annotated, Any

import msgspec

# The bounds keep out NaN, and what would overflow a sum or have no date.
Seconds = Annotated[float, msgspec.Meta(gt=-2e11, lt=2e11)]
Time = Annotated[float, msgspec.Meta(ge=0, lt=2e11)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=10**15)]

NOT_JSON = (json.JSONDecodeError, UnicodeError, RecursionError)
WRONG_SHAPE = msgspec.ValidationError

_decoder = functools.cache(msgspec.json.Decoder)


def decode(text: bytes, shape: Any = Any) -> Any:
    try:
        return _decoder(shape).decode(text)
    except WRONG_SHAPE:
        raise
    except (msgspec.DecodeError, UnicodeError):
        # Only the slower parser takes a lone surrogate, which stands for a byte that is not UTF-8.
        return msgspec.convert(json.loads(text), shape)
