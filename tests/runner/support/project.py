"""A miniature project, and gpumatrix run on it as a user would."""

from __future__ import annotations

import copy
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
import uuid
import xml.etree.ElementTree as ElementTree
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import yaml

from support.fleet import Fleet

PATIENCE = 180
NOT_INHERITED = ("PYTEST_", "CUDA_", "OMP_", "COV_", "GITHUB_", "GITLAB_CI", "BUILDKITE")


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


@dataclass
class Finished:
    code: int
    output: str
    out: Path

    def __repr__(self):
        return f"exit {self.code}\n{self.output}"

    @cached_property
    def report(self):
        ElementTree.parse(self.out / "junit.xml")
        return json.loads((self.out / "report.json").read_text(encoding="utf-8"))

    @property
    def results(self):
        """By the last part of the id."""
        named = {result["test"].rpartition("::")[2]: result for result in self.report["results"]}
        assert len(named) == len(self.report["results"]), "a test has several results"
        return named

    @property
    def outcomes(self):
        return {name: result["outcome"] for name, result in self.results.items()}

    @property
    def cells(self):
        return {f"{cell['target']}/{cell['group']}": cell for cell in self.report["cells"]}

    @property
    def statuses(self):
        return {name: cell["status"] for name, cell in self.cells.items()}

    @property
    def cell(self):
        (only,) = self.report["cells"]
        return only

    def findings(self, kind):
        return {finding["test"]: finding["detail"] for finding in self.report["audit"] if finding["kind"] == kind}

    def log(self, name):
        return (self.out / self.results[name]["tries"][-1]["log"]).read_text(encoding="utf-8")


class Project:
    def __init__(self, folder, base_image=None):
        self.root = folder / "project"
        self.root.mkdir()
        self.base_image = base_image
        self.fleet = None
        self.patience = PATIENCE
        self._mark = uuid.uuid4().hex
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
        inherited.pop("CI", None)
        self.env = {
            **inherited,
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "PYTHONDONTWRITEBYTECODE": "1",  # bytecode hides an edit that keeps a file's size, within a second
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "COLUMNS": "120",
            "XDG_CACHE_HOME": str(folder / "cache"),
            "MARK": self._mark,
        }
        self.matrix()

    def with_gpus(self, *cards):
        self.fleet = Fleet(self.root.parent / "fleet", cards)
        self.env.pop("CUDA_VISIBLE_DEVICES")
        self.env.update(self.fleet.env)
        self.matrix()
        return self.fleet

    def matrix(self, top=None, **group):
        """One group, `unit`, on one target; or whatever `top` says."""
        content = {
            "version": 1,
            "runtime": "docker" if self.base_image else "process",
            "targets": {"hopper": {"gpu": "hopper"}} if self.fleet else {"cpu": {"gpu": "none"}},
            "groups": {"unit": group if {"commands", "tests"} & group.keys() else {"tests": "tests", **group}},
        }
        if self.base_image:
            content["image"] = {"base": self.base_image, "network": "host"}
            content["defaults"] = {"env": {"MARK": self._mark}}
        if self.base_image and self.fleet:
            content["mounts"] = [f"{self.fleet.folder}:{self.fleet.folder}"]
            content["defaults"]["env"] |= dict.fromkeys(("LD_LIBRARY_PATH", "PYTHONPATH"), str(self.fleet.folder))
        self.write("matrix.yaml", yaml.safe_dump(content | (top or {}), sort_keys=False))

    def on_another_machine(self, folder):
        """A fresh checkout at another path, with no caches."""
        other = copy.copy(self)
        other.root, other.env = folder / "project", {**self.env, "XDG_CACHE_HOME": str(folder / "cache")}
        left_out = shutil.ignore_patterns(".gpumatrix", "__pycache__", "out")
        shutil.copytree(self.root, other.root, ignore=left_out, copy_function=shutil.copyfile)
        return other

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def suite(self, text, name="tests/test_suite.py"):
        imports = "import ctypes, os, signal, subprocess, sys, time\nfrom pathlib import Path\nimport pytest\n"
        self.write(name, imports + "import stub_gpu\n" * bool(self.fleet) + textwrap.dedent(text))

    def between_healthy_tests(self, text):
        self.suite(f"def test_before(): pass\n{textwrap.dedent(text)}\ndef test_after(): pass\n")

    def lines(self, name):
        path = self.root / name
        return path.read_text().splitlines() if path.exists() else []

    def start(self, *arguments, program="gpumatrix", **options):
        options = {"cwd": self.root, "stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, **options}
        command = [sys.executable, "-m", program, *map(str, arguments)]
        return subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, text=True, **options)

    def finish(self, process, out="out"):
        try:
            output = process.communicate(timeout=self.patience)[0]
        finally:
            process.kill()
        assert "\nTraceback" not in f"\n{output}", output
        return Finished(process.returncode, output, self.root / out)

    def call(self, *arguments, out="out", **options):
        return self.finish(self.start(*arguments, **options), out)

    def run(self, *arguments, out="out"):
        finished = self.call("run", "--out", out, *arguments, out=out)
        assert self.processes() == {}, finished
        return finished

    def merge(self, *arguments):
        return self.call("report", *arguments, "--out", "merged", out="merged")

    def paste(self, command):
        """Run a command that a report gives, in a shell."""
        done = subprocess.run(["bash", "-c", command], cwd=self.root, env=self.env, capture_output=True, text=True)
        return Finished(done.returncode, done.stdout + done.stderr, self.root / ".gpumatrix" / "run")

    def commit(self):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for arguments in (
            ["init", "-q"],
            ["add", "matrix.yaml", "tests"],
            [*who, "commit", "-qm", "x", "--allow-empty"],
        ):
            subprocess.run(["git", *arguments], cwd=self.root, check=True, capture_output=True)

    def processes(self):
        """Every process that descends from one of this project's runs, in a container or not."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            try:
                if f"MARK={self._mark}".encode() in (folder / "environ").read_bytes():
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
            except OSError:
                continue
        return found

    def containers(self, root=None):
        if not self.base_image:
            return []
        from gpumatrix.images.engine import connect

        with connect().client() as api:
            every = api.containers(all=True)
        return [
            found["Id"] for found in every if any(m.get("Source") == str(root or self.root) for m in found["Mounts"])
        ]
