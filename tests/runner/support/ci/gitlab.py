"""Runs a pipeline with gitlab-ci-local, each job in its own copy. A server on loopback stands in for the API."""

from __future__ import annotations

import re
import shutil

from support.ci.site import Api, Site, git, tool

_SOURCES = {"push": "push", "pull_request": "merge_request_event", "schedule": "schedule"}
_LAST_REPORT = "/projects/1/jobs/artifacts/main/raw/.gpumatrix/ci/report/report.json?job=gpumatrix%20report"
_LAST_CACHE = "/projects/1/jobs/artifacts/main/download?job=gpumatrix%20cache%20"


class Gitlab(Site):
    system = "gitlab"
    file = ".gitlab-ci.yml"
    job_name = "${CI_JOB_NAME//:/}"
    shard = "$CI_NODE_INDEX"
    last_report = None

    def carry_out(self, event, fork, optional=None):
        program = tool("gitlab-ci-local")
        self.place({name: job["tags"][0] for name, job in self.pipeline.items() if "tags" in job})
        clone = self.work / "clone"
        git(self.work, "clone", "-q", "--branch", self.branch, self.remote, clone)
        git(clone, "remote", "set-head", "origin", "main")
        with Api(self._answer) as api:
            git(clone, "remote", "set-url", "origin", f"{api}/team/project.git")
            variables = {"CI_PIPELINE_SOURCE": _SOURCES[event], "CI_API_V4_URL": api, "CI_PROJECT_ID": 1}
            variables |= {"CI_JOB_TOKEN": "token", "KEY": "sesame"}
            if event == "pull_request":
                variables["CI_MERGE_REQUEST_DIFF_BASE_SHA"] = git(self.root, "merge-base", "main", "HEAD")
                variables |= {"CI_MERGE_REQUEST_PROJECT_ID": 1, "CI_MERGE_REQUEST_SOURCE_PROJECT_ID": 1 + fork}
            command = [program, "--force-shell-executor", "--shell-isolation", "--no-color", "--no-artifacts-to-source"]
            command += [f"--variable={name}={value}" for name, value in variables.items()]
            command += [f"--manual=test ada-{optional}"] * bool(optional)
            _, log = self.call(command, cwd=clone)
        verdict = re.search(r"(PASS|FAIL) +gpumatrix report", log)
        assert verdict, log
        report = next(clone.glob(".gitlab-ci-local/artifacts/*/.gpumatrix/ci/report/report.json"), None)
        if verdict[1] == "PASS" and event != "pull_request":
            self.last_report = shutil.copy(report, self.folder / "last-report.json")
            for kept in clone.glob(".gitlab-ci-local/artifacts/*/.gpumatrix/ci/cache/*"):
                shutil.make_archive(self.folder / kept.name, "zip", kept.parents[3], ".gpumatrix")
        return verdict[1] == "PASS", report, log

    def _answer(self, path, headers):
        if path.startswith(_LAST_CACHE) and headers["JOB-TOKEN"] == "token":
            archive = self.folder / f"{path.removeprefix(_LAST_CACHE)}.zip"
            return archive.read_bytes() if archive.exists() else None
        if path == _LAST_REPORT and headers["JOB-TOKEN"] == "token" and self.last_report:
            return "/storage"
        return self.last_report.read_bytes() if path == "/storage" and "JOB-TOKEN" not in headers else None
