"""Measures how much of its tolerance each comparison of torch and numpy uses.

The public functions stay the objects that they are, since TorchScript, `__torch_function__` and pickle go by identity.
So each hook lies below one. A measurement that goes wrong is dropped, and never touches the test.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, Callable, NamedTuple

from ..clipping import read_file
from ..protocol import MessageReader, ToleranceUse, encode
from ..unpatched import os
from .after_import import after_import

_Measure = Callable[[Any, Any, Any, Any], "tuple[float, float] | None"]  # the worst share, and that element's error
_PIECE = 1 << 22  # elements at a time, so that a test which just fits in memory still does
_MOST = 1e9  # stands for a difference where none was allowed
_LIBRARY = ("torch", "numpy")


class _Failure(NamedTuple):
    use: ToleranceUse
    code: types.CodeType  # of the test's frame, with the line that it was at
    line: int


class Comparisons:
    """The running test's worst. One that failed counts only if the test ended there: it may be meant to fail."""

    def __init__(self, path: str, root: str, is_shared: Callable[[], bool]) -> None:
        self._path, self._root, self._pid = path, root, os.getpid()  # a fork leaves its worst in that file
        self._is_shared, self._file = is_shared, ""
        self._worst: ToleranceUse | None = None
        self._failure: _Failure | None = None
        self._ended_there = False
        self._torch = _TorchHooks(self)
        after_import("torch", self._torch.install)
        after_import("torch._dynamo", self._torch.hide_from_dynamo)
        after_import("numpy.testing._private.utils", self._hook_numpy)

    def begin_test(self, file: str) -> None:
        self._file, self._worst, self._failure, self._ended_there = file, None, None, False

    def note_error(self, traceback: Iterable[Any]) -> None:
        """It has pytest's entries."""
        failure = self._failure
        with contextlib.suppress(Exception):
            for entry in traceback if failure else ():
                if failure and entry.frame.code.raw is failure.code:
                    # An `assert` of several lines fails at its first.
                    self._ended_there |= 0 <= failure.line - (entry.lineno + 1) < len(entry.statement)

    def take(self, outcome: str) -> ToleranceUse | None:
        found = [self._worst] if self._worst else []
        if written := read_file(self._path):
            found += [message["use"] for message in MessageReader[Any]().feed(written.encode())]
            os.remove(self._path)
        if outcome != "passed":  # its worst so far would say that all was well
            found = [self._failure.use] if outcome == "failed" and self._failure and self._ended_there else []
        return max(found, key=lambda use: use["share"], default=None)

    def add(self, measure: _Measure, *values: Any, held: bool, asserts: bool = True) -> None:
        """`values` are actual, expected, rtol and atol."""
        if self._is_shared():
            return
        self._failure = self._failure if held else None
        with contextlib.suppress(Exception):
            frames = [f for f in _stack() if f.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARY]
            frames = [frame for frame in frames if frame.f_globals is not globals()]
            if not asserts and "-packages" in frames[0].f_code.co_filename and "-packages" not in self._file:
                return  # a library decides something by it
            share, error = map(float, measure(*values) or ())
            if not (share >= 0 if held else share > 1):  # which a NaN is not
                return
            frame = next((frame for frame in frames if frame.f_code.co_filename == self._file), frames[0])
            place = f"{frame.f_code.co_filename.removeprefix(self._root + '/')}:{frame.f_lineno}"
            # Half precision rounds its own limit, and so lets through a little more.
            use: ToleranceUse = {"share": min(share, 1.0 if held else _MOST), "error": error, "place": place}
            if not held:
                self._failure = _Failure(use, frame.f_code, frame.f_lineno)
            elif self._worst is None or use["share"] > self._worst["share"]:
                self._keep(use)

    def _keep(self, use: ToleranceUse) -> None:
        self._worst = use
        if os.getpid() != self._pid:
            with open(self._path, "ab") as file:
                file.write(encode({"op": "compared", "use": use}))

    @contextlib.contextmanager
    def around(self, measure: _Measure, *values: Any) -> Iterator[None]:
        """For a comparison that raises if it fails."""
        __tracebackhide__ = True
        try:
            yield
        except Exception:
            self.add(measure, *values, held=False)
            raise
        self.add(measure, *values, held=True)

    def _hook_numpy(self, utils: Any) -> None:
        if (original := getattr(utils, "assert_array_compare", None)) is None:
            return

        @functools.wraps(original)
        def compare(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            caller = sys._getframe(1)
            if caller.f_code.co_name != "assert_allclose":
                return original(*args, **kwargs)
            with self.around(_of_arrays, *map(caller.f_locals.get, ("actual", "desired", "rtol", "atol"))):
                return original(*args, **kwargs)

        utils.assert_array_compare = compare


def _stack() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is not vars(contextlib):
            yield frame
        frame = frame.f_back


class _TorchHooks:
    def __init__(self, comparisons: Comparisons) -> None:
        self._comparisons = comparisons
        self._methods: list[tuple[type, str, Any]] = []
        self._library: Any = None  # its kernels last as long as it does

    def install(self, torch: Any) -> None:
        around, self._torch = self._comparisons.around, torch
        with contextlib.suppress(AttributeError, RuntimeError):  # a release that lacks them is left as it is
            pairs, self._isclose = torch.testing._comparison, torch.isclose
            tensors, numbers = pairs.TensorLikePair._compare_regular_values_close, pairs.NumberPair.compare

            def compare_tensors(pair: Any, actual: Any, expected: Any, **given: Any) -> Any:
                __tracebackhide__ = True
                with around(_of_tensors, actual, expected, given.get("rtol"), given.get("atol")):
                    return tensors(pair, actual, expected, **given)

            def compare_numbers(pair: Any) -> Any:
                __tracebackhide__ = True
                with around(_of_numbers, pair.actual, pair.expected, pair.rtol, pair.atol):
                    return numbers(pair)

            self._methods = [
                (pairs.TensorLikePair, "_compare_regular_values_close", compare_tensors),
                (pairs.NumberPair, "compare", compare_numbers),
            ]
            self._attach(lambda function: function)

    def hide_from_dynamo(self, dynamo: Any) -> None:
        """Or it would compile the hooks, where a compiled function compares."""
        if self._library is not None:
            self._attach(dynamo.disable)

    def _attach(self, wrap: Callable[[Any], Any]) -> None:
        for owner, name, method in self._methods:
            setattr(owner, name, wrap(method))
        self._library = None
        self._library = self._torch.library.Library("aten", "IMPL")
        # This key goes before torch's own kernel, and leaves each backend's to a library that brings one.
        self._library.impl("allclose", wrap(self._allclose), "CompositeExplicitAutogradNonFunctional")

    def _allclose(
        self, actual: Any, expected: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: Any = False
    ) -> Any:
        """As torch's own kernel, with the defaults of its schema."""
        __tracebackhide__ = True
        held = self._isclose(actual, expected, rtol, atol, equal_nan).all().item()
        self._comparisons.add(_of_tensors, actual, expected, rtol, atol, held=held, asserts=False)
        return held


# Each of these gives None where the comparison is exact, or has no elements. A NaN is no distance.


def _of_numbers(actual: Any, expected: Any, rtol: float, atol: float) -> tuple[float, float] | None:
    error, allowed = abs(actual - expected), atol + rtol * abs(expected)
    if not (rtol or atol) or not error < 1e100:
        return None
    return (error / allowed if allowed else _MOST * bool(error)), error


def _of_arrays(actual: Any, expected: Any, rtol: Any, atol: Any) -> tuple[float, float] | None:
    numpy = sys.modules["numpy"]
    if not (rtol or atol) or not {type(actual).__name__, type(expected).__name__} <= {"ndarray", "MaskedArray"}:
        return None
    kind = numpy.result_type(actual, expected, numpy.float64)
    actual, expected = (x if type(x) is numpy.ndarray else x.astype(kind).filled(numpy.nan) for x in (actual, expected))
    found = []
    with numpy.errstate(all="ignore"):
        for left, right in _pieces(*numpy.broadcast_arrays(numpy.atleast_1d(actual), expected)):
            left, right = left.astype(kind), right.astype(kind)
            errors = abs(left - right).ravel()
            shares = numpy.nan_to_num(errors / (atol + rtol * abs(right)).ravel(), nan=0.0, posinf=_MOST)
            at = shares.argmax()
            found.append((float(shares[at]), float(errors[at])))
    return _worst_of(found)


def _of_tensors(actual: Any, expected: Any, rtol: float, atol: float) -> tuple[float, float] | None:
    torch = sys.modules["torch"]
    # A subclass may do anything for an operation, such as wait for other ranks.
    if not (rtol or atol) or not {type(actual), type(expected)} <= {torch.Tensor, torch.nn.Parameter}:
        return None
    kind = actual.dtype if actual.is_floating_point() or actual.is_complex() else torch.float64
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # a test may be counting operations
        kind, found = torch.promote_types(kind, torch.float32), []
        for left, right in _pieces(*torch.broadcast_tensors(actual.detach(), expected.detach())):
            right = right.to(kind)
            errors = (left.to(kind) - right).abs().flatten()
            shares = (errors / right.abs().mul_(rtol).add_(atol).flatten()).nan_to_num_(nan=0.0, posinf=_MOST)
            share, at = shares.max(0)
            found.append(torch.stack((share, errors.take(at))))
        return _worst_of(torch.stack(found).tolist())  # the only wait for the GPU


def _pieces(left: Any, right: Any) -> Iterator[tuple[Any, Any]]:
    """Views of two arrays or tensors of one shape."""
    shape = list(left.shape)
    size = math.prod(shape)
    if size > _PIECE:
        axis = next(at for at, length in enumerate(shape) if length > 1)
        step = max(1, _PIECE * shape[axis] // size)
        for start in range(0, shape[axis], step):
            part = (*[slice(None)] * axis, slice(start, start + step))
            yield from _pieces(left[part], right[part])
    elif size:
        yield left, right


def _worst_of(found: Any) -> tuple[float, float] | None:
    share, error = max(found, default=(None, 0.0))
    return None if share is None else (share, error if error < 1e100 else 0.0)
