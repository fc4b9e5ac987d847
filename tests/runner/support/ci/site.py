"""A repository with its remote, and runners of several kinds, on which a generated pipeline is carried out."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import subprocess
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer

import yaml

from support.fleet import Fleet
from support.libraries import lacking
from support.project import PATIENCE, Project

CARDS = {"l4": ["L4"], "h100": ["H100"], "h100x2": ["H100", "H100"]}
_SYSTEM_VARIABLES = ("CI", "GITHUB_", "GITLAB_", "BUILDKITE", "DOCKER_", "GPUMATRIX_")


def tool(name):
    """From `.ci/pipelines`. Skips without it, but fails in CI."""
    found = shutil.which(name, path=os.environ.get("GPUMATRIX_TEST_CI_TOOLS", "") + os.pathsep + os.environ["PATH"])
    if found is None:
        lacking(f'no {name}: run `eval "$(sudo .ci/pipelines start DIR)"`')
    return found


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    done = subprocess.run(["git", *who, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit_all(folder):
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "change")


def runners(name, **more):
    return {"github": ["self-hosted", name], "gitlab": name, "buildkite": name, **more}


@dataclass
class Outcome:
    green: bool  # the last job passed
    report: dict | None
    started: list[str]  # the kind of runner of each job that took a GPU machine
    log: str = field(repr=False)

    @property
    def statuses(self):
        return {f"{cell['target']}/{cell['group']}": cell["status"] for cell in self.report["cells"]}


class Site:
    """A system's subclass carries a pipeline out. `ci.setup` makes each job's shell the machine that it asked for."""

    system: str
    file: str
    job_name: str  # shell text for the running job's name
    shard: str  # and for its shard, from 1
    draft, labels = False, ()

    def __init__(self, folder):
        self.folder = folder
        self.project = Project(folder)
        self.root = self.project.root
        self.fleets = {name: Fleet(folder / name, cards) for name, cards in CARDS.items()}
        self.env = {k: v for k, v in self.project.env.items() if not k.startswith((*_SYSTEM_VARIABLES, "CUDA_"))}
        self.env |= {"HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/no-engine.sock"}
        self.remote = folder / "remote.git"
        self.count = 0
        self._write_project()

    def _write_project(self):
        top = {
            "ci": {"install": False, "setup": f". {shlex.quote(str(self.folder / 'machine.sh'))}"},
            "targets": {
                "ada": {"gpu": "ada", "runners": runners("l4")},
                "hopper": {"gpu": "hopper", "runners": [runners("h100", gpus=1), runners("h100x2", gpus=2)]},
            },
            "groups": {
                "kernels": {"tests": "tests/kernels", "shards": 2, "paths": ["src/kernels/", "!*.md"]},
                "pair": {"tests": "tests/pair", "gpus": 2, "targets": "hopper", "paths": "src/comm/", "secrets": "KEY"},
                "slow": {"tests": "tests/slow", "optional": True, "targets": "ada"},
            },
        }
        self.project.matrix(top)
        for folder in ("kernels", "comm"):
            self.project.write(f"src/{folder}/common.h", "")
        for group, cases in (("kernels", 4), ("pair", 1), ("slow", 1)):
            body = f"""
            version = len(list(Path("src").glob("*/*.py")))
            @pytest.mark.parametrize("case", range({cases}))
            def test_{group}(case):
                with open({str(self.folder / "executed")!r}, "a") as log:
                    gpus = os.environ["CUDA_VISIBLE_DEVICES"] or "cpu"
                    print("{group}", case, gpus, os.environ.get("KEY", "-"), file=log)
                kernel = Path(os.environ["TRITON_CACHE_DIR"], f"{group}-{{case}}-{{version}}", "cubin")
                if not kernel.exists():
                    kernel.parent.mkdir()
                    kernel.touch()
                    with open({str(self.folder / "compiled")!r}, "a") as log: print(kernel.parent.name, file=log)
            """
            self.project.suite(body, f"tests/{group}/test_{group}.py")
        self.generate()
        git(self.folder, "clone", "-q", "--bare", self.root, self.remote)
        git(self.root, "remote", "add", "origin", self.remote)
        git(self.root, "fetch", "-q")
        git(self.root, "remote", "set-head", "origin", "main")

    def generate(self, *flags):
        made = self.project.call("ci", self.system, *flags, stderr=subprocess.DEVNULL)
        assert made.code == 0
        self.project.write(self.file, made.output)
        self.pipeline = yaml.safe_load(made.output)
        commit_all(self.root)

    def propose(self, path):
        """Branch off main, and change one file."""
        git(self.root, "checkout", "-qB", "change", "main")
        self.project.write(path, "changed")
        commit_all(self.root)

    def change_matrix(self, cpu=False, **ci):
        """On main. With `cpu`, the kernels also run on a target that needs no GPU."""
        matrix = yaml.safe_load((self.root / "matrix.yaml").read_text())
        matrix["ci"] |= ci
        matrix["targets"] |= {"cpu": {"gpu": "none"}} if cpu else {}
        self.project.write("matrix.yaml", yaml.safe_dump(matrix, sort_keys=False))
        self.generate()
        git(self.root, "push", "-q", "origin", "main")

    def run(self, event="push", *, lose=None, fork=False, draft=False, labels=(), **options):
        """`lose` is a kind of runner and a shard: that job dies before it does anything, in every try."""
        self.draft, self.labels = draft, labels
        self.count += 1
        self.work = self.folder / f"run-{self.count}"
        self.work.mkdir()
        git(self.root, "push", "-qf", "origin", "HEAD")
        self.commit, self.branch = git(self.root, "rev-parse", "HEAD"), git(self.root, "branch", "--show-current")
        for name in ("started", "executed", "compiled"):
            (self.folder / name).write_text("")
        self._lose = lose
        green, report, log = self.carry_out(event, fork, **options)
        print(log)
        assert "Traceback" not in log, log
        report = json.loads(report.read_text()) if report and report.exists() else None
        return Outcome(green, report, sorted((self.folder / "started").read_text().split()), log)

    def place(self, runner_of_job):
        lines = [f'case "{self.job_name}" in']
        for job, runner in runner_of_job.items():
            if runner in self.fleets:
                exports = shlex.join(f"{name}={value}" for name, value in self.fleets[runner].env.items())
                dies = f'[ "{self.shard}" != {self._lose[1]} ] || exit 137' if runner in (self._lose or ()) else ":"
                lines.append(f"'{job}' | '{job} '*) {dies}; export {exports}; echo {runner} >>{self.folder}/started ;;")
        (self.folder / "machine.sh").write_text("\n".join([*lines, "*) export CUDA_VISIBLE_DEVICES= ;;", "esac\n"]))

    def executed(self):
        """What the tests themselves saw: group, case, kind of runner, secret."""
        kinds = {uuid: name for name, fleet in self.fleets.items() for uuid in fleet.uuids} | {"cpu": "cpu"}
        rows = [line.split() for line in (self.folder / "executed").read_text().splitlines()]
        return sorted((group, int(case), kinds[gpus.split(",")[0]], key) for group, case, gpus, key in rows)

    def compiled(self):
        """The kernels that no cache had. Each Python file under src makes new versions of them."""
        return sorted((self.folder / "compiled").read_text().split())

    def call(self, command, env=None, cwd=None):
        done = subprocess.run(
            list(map(str, command)),
            cwd=cwd or self.root,
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )
        return done.returncode, done.stdout


class Api:
    """Answers on loopback. `answer(path, headers)` gives a body, a URL to be sent on to, or None for 404."""

    def __init__(self, answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                found = answer(self.path, self.headers)
                self.send_response({bytes: 200, str: 302}.get(type(found), 404))
                if isinstance(found, str):
                    self.send_header("Location", found)
                self.end_headers()
                self.wfile.write(found if isinstance(found, bytes) else b"")

            def log_message(self, *_):
                pass

        self._server = HTTPServer(("127.0.0.1", 0), Handler)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()
        return f"http://127.0.0.1:{self._server.server_port}"

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
