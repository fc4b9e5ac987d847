"""Turns parsed flags, and pytest's arguments, into a Request."""

from __future__ import annotations

import argparse
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from gpumatrix.cli.pytest_arguments import read_pytest_arguments
from gpumatrix.errors import UsageError
from gpumatrix.matrix.variables import Variables
from gpumatrix.planning.selection import Selection
from gpumatrix.reports.stream import has_keyboard
from gpumatrix.request import Request


def to_request(options: argparse.Namespace) -> Request:
    given = dict(vars(options))
    narrowing, max_failures, last_failed, or_nothing = read_pytest_arguments(options.pytest_args)
    if last_failed:
        if "failed" not in given or given["resume"] or given["case"] is not None:
            raise UsageError("pytest's --lf goes only with `gpumatrix run`, and not with --resume or --case.")
        given["failed" if or_nothing else "last_failed"] = True
    if narrowing.debugs and (options.command == "submit" or not has_keyboard()):
        raise UsageError(
            "pytest's --pdb and --trace need a terminal, and this run has none. Use `gpumatrix run` in the foreground "
            "of one, with no pipe: on Slurm under `srun --pty`, and on another machine with --on."
        )
    if "" in given.get("test", ()):
        raise UsageError("--test is empty. Give a test's id, such as tests/test_a.py::test_x.")
    if given.get("resume") and (given.get("failed") or given.get("repeat", 1) > 1):
        raise UsageError("--resume cannot go with --failed or --repeat. Run those again from the start.")
    if given.get("full") and given["reuse"] is None:
        raise UsageError("--full goes with --reuse DIR. Without that, every test runs anyway.")
    tests = [_function_of(given)] if given.get("case") is not None else given.get("test", ())
    narrowing = replace(narrowing, tests=tuple(tests), entries=tuple(given.get("entry", ())))
    targets, groups, tags = (tuple(given.get(key, ())) for key in ("target", "group", "tag"))
    selection = Selection(targets, groups, tags, given.get("all", False), given.get("optional", False), narrowing)
    given["on"] = tuple(dict.fromkeys(given.get("on", ())))
    given["releases"] = tuple(given.get("releases", ()))
    if given["on"] and given.get("ci_plan"):
        raise UsageError("--on cannot go with --ci-plan. Give the pipeline's job a runner that has the GPUs.")
    # The other flags have the names of their fields.
    same = {field.name for field in fields(Request)} & given.keys()
    return Request(
        selection=selection,
        images=dict(map(_image, given.get("image", ()))),
        variables=Variables.parse(given.get("env", ())),
        max_failures=given.get("maxfail") or max_failures,
        **{key: given[key] for key in same},
    )


def _function_of(given: Mapping[str, Any]) -> str:
    if len(given["test"]) != 1 or "::" not in given["test"][0] or given.get("failed"):
        raise UsageError("--case goes with one --test that names a test, as in a repro command, and not with --failed.")
    file, _, name = given["test"][0].partition("::")
    return f"{file}::{name.partition('[')[0]}"


def _image(text: str) -> tuple[str | None, str]:
    target, _, name = text.rpartition("=")
    if not name:
        raise UsageError(f'--image: expected [TARGET=]REF such as hopper=my/image:1.0, not "{text}".')
    return target or None, os.path.abspath(os.path.expanduser(name)) if name.endswith(".sif") else name
