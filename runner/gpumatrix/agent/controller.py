"""The process that stands for a session which several share, as xdist's controller does. It runs no test."""

from __future__ import annotations

import glob
import os
import pickle
import types

import pytest

from .hooks import END_OF_SESSION, unknown_hooks
from .protocol import Message
from .slot import Slot
from .transcript import replay, writes_reports
from .xdist_role import NODE, OUTPUT, worker_input
from .zygote import read_spec


def is_needed(config: pytest.Config) -> bool:
    """Whether anything would take one worker's tests for all of them, or waits to hear of the workers."""
    hooks = unknown_hooks(config, *END_OF_SESSION, "pytest_configure_node", "pytest_testnodedown")
    return bool(hooks) or writes_reports(config)


def control(slot: Slot, spec: Message, session: pytest.Session, first_environment: dict[str, str]) -> None:
    """Until the session closes, and its hooks and plugins have heard of every test."""
    config = session.config
    variables = dict(os.environ.items() - first_environment.items())
    slot.send({"op": "controlling"})
    while (order := slot.next_order())["op"] == "node":
        given = worker_input(spec, order["name"])
        _call(config, "pytest_configure_node", node=_node(config, workerinput=given))
        path = os.path.join(order["folder"], NODE)
        try:
            with open(f"{path}.part", "wb") as file:
                pickle.dump((given, variables), file)
            os.rename(f"{path}.part", path)
        except FileNotFoundError:  # a spare that is no longer wanted
            continue
    replay(session, read_spec(slot.folder, "transcript"), spec["root"])
    for path in sorted(glob.glob(glob.escape(os.path.join(spec["scratch"], OUTPUT)) + "*")):
        with open(path, "rb") as left:
            _call(config, "pytest_testnodedown", node=_node(config, **pickle.load(left)), error=None)
        os.remove(path)


def _node(config: pytest.Config, **values: Message) -> types.SimpleNamespace:
    gateway = types.SimpleNamespace(id=values["workerinput"]["workerid"])
    return types.SimpleNamespace(config=config, gateway=gateway, **values)


def _call(config: pytest.Config, name: str, **arguments: object) -> None:
    for implementation in reversed(unknown_hooks(config, name)):
        implementation.function(*(arguments[argument] for argument in implementation.argnames))
