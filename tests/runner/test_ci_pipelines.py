"""What `gpumatrix ci` prints, judged by each system's schema, linters and limits."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from gpumatrix.ci.gitlab import as_globs
from gpumatrix.images.engine import connect
from support.ci.buildkite import DynamicBuildkite, interpolate, uploaded
from support.ci.site import Api, commit_all, runners, tool
from support.containers import write_wheel
from support.engine import require_engine
from support.libraries import needs_git
from support.services import local_registry

ROOT = Path(__file__).parents[2]
SCHEMAS = {"github": "github-workflows", "gitlab": "gitlab-ci", "buildkite": "buildkite"}
LONG = "n" * 62
EMPTY_REPORT = '{"version": 1, "commit": "%s", "results": []}'
ROBOT = "robot:$2b$04$IgWX.y/w0dKTM2TeQMyTqOOtJyoEDpnYkaNM3ZbPzpIkvZWNjRCZW"  # whose password is sesame
PLAIN = {"targets": {"hopper": {"gpu": "hopper"}, "cpu": {"gpu": "none"}}}
RICH = {
    "runtime": "auto",
    "image": {"registry": "ghcr.io/team/ci"},
    "ci": {"install": "git+https://example.invalid/g@1", "strict": True, "reuse": True, "branches": ["main", "v1.x/*"]},
    "targets": {
        "hopper": {
            "gpu": "hopper",
            "image": {"cuda": ["12.8", "13.0"]},
            "runners": [runners("one", gpus=1), {"gpus": 8, "github": {"group": "big"}, "gitlab": 8, "buildkite": 8}],
        },
        LONG: {"gpu": "ada", "image": {"registry": "registry.example.invalid/ci"}, "runners": runners("one")},
        "on": {"gpu": "ada", "optional": True, "runners": [runners("one")]},
    },
    "groups": {
        "1e3": {"tests": "tests", "shards": 3, "paths": [f"src/{i}/" for i in range(70)], "secrets": "HF_TOKEN"},
        "on": {"tests": "tests", "gpus": 2, "optional": True, "time_limit": "10m"},
        f"{LONG}.1": {"commands": "true", "image": {"name": "prebuilt"}, "targets": LONG},
        f"{LONG}.2": {"commands": "true", "optional": True},
    },
}
HUGE = {
    "targets": {"hopper": {"gpu": "hopper", "runners": runners("one")}},
    "groups": {f"g{i}": {"tests": f"t/{i}", "shards": 2, "paths": f"s/{i}/", "optional": i < 20} for i in range(308)},
}


def pipeline(project, system):
    made = project.paste(f"gpumatrix ci {system} > printed")
    assert made.code == 0, made
    return (project.root / "printed").read_text()


def passes(*command, cwd=None):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(command, cwd=cwd, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def lint_workflows(root):
    files = sorted(root.glob(".github/workflows/*.yml"))
    passes(tool("actionlint"), "-config-file", root / ".github/actionlint.yaml", *files, cwd=root)
    passes("zizmor", "--offline", "--strict-collection", *files)


@pytest.mark.parametrize("system", SCHEMAS)
def test_schemas_and_linters(project, system):
    files = []
    label = PLAIN | {"runtime": "auto", "ci": {"wait_for": {"label": "ci/run gpu"}, "registry": True}}
    for name, top in {"plain": PLAIN, "rich": RICH, "huge": HUGE, "label": label}.items():
        project.matrix(top)
        files.append(project.write(f".github/workflows/{name}.yml", pipeline(project, system)))
    passes("check-jsonschema", "--builtin-schema", f"vendor.{SCHEMAS[system]}", *files)
    if system == "github":
        project.write(".github/actionlint.yaml", "self-hosted-runner: {labels: [hopper, one]}")
        lint_workflows(project.root)


def test_this_repositorys_workflows(project):
    checked = project.call("ci", "github", "--check", ".github/workflows/gpumatrix.yml", cwd=ROOT)
    assert checked.code == 0, checked
    passes("check-jsonschema", "--builtin-schema", "vendor.github-workflows", *ROOT.glob(".github/workflows/*"))
    lint_workflows(ROOT)


def test_github_gives_each_job_only_what_it_needs(project):
    project.matrix(RICH)
    workflow = yaml.safe_load(pipeline(project, "github"))
    for name, job in workflow["jobs"].items():
        shards = job["strategy"]["matrix"]["job"] if name.startswith("test") else ()
        groups = {item["group"] for item in shards}
        assert ("secrets.HF_TOKEN" in json.dumps(job)) == (groups == {"1e3"}) or name.startswith("retry")
        assert "write" not in job["permissions"].values() or name.startswith("build")
        assert not any("${{" in step.get("run", "") for step in job["steps"])
        assert (job["runs-on"] == {"group": "big"}) == (groups == {"on"} and "hopper" in name)
    assert workflow["permissions"] == {}


def test_dependabot_gets_no_build_job_since_it_has_no_secret_to_push_with(project):
    project.matrix({"runtime": "auto", "image": {"registry": "registry.example.invalid/ci"}})
    commit_all(project.root)
    project.paste("git update-ref refs/remotes/origin/main HEAD")
    project.suite("def test_new(): pass")
    event = project.write(
        "event.json", json.dumps({"pull_request": {e: {"repo": {"id": 1}} for e in ("head", "base")}})
    )
    project.env |= {"GITHUB_EVENT_NAME": "pull_request", "GITHUB_EVENT_PATH": str(event), "GITHUB_BASE_REF": "main"}
    for actor, jobs in (("member", '["build-1", "test-cpu"]'), ("dependabot[bot]", '["test-cpu"]')):
        project.env |= {"GITHUB_ACTOR": actor, "GITHUB_OUTPUT": "outputs"}
        assert project.call("ci", "github", "--start", "plan").code == 0
        assert project.lines("outputs")[-2] == f"jobs={jobs}"


def test_the_name_that_goes_into_githubs_cache_keys_has_no_comma(project):
    project.matrix()
    (project.root / "matrix.yaml").rename(project.root / "a,b.yaml")
    assert "\nname: gpumatrix (a b.yaml)\n" in project.call("ci", "github", "--matrix", "a,b.yaml").output


def test_gitlab_ends_a_script_in_time_to_upload_its_results(project):
    project.matrix(RICH)
    jobs = yaml.safe_load(pipeline(project, "gitlab"))
    for group, script, job in (("1e3", "240m", "255 minutes"), ("on", "70m", "85 minutes")):
        template = jobs[f".gpumatrix {group}"]
        assert (template["variables"]["RUNNER_SCRIPT_TIMEOUT"], template["timeout"]) == (script, job)
    assert not any("timeout" in job for name, job in jobs.items() if name.startswith("test "))


def test_large_matrices_keep_to_each_systems_limits(project):
    project.matrix(HUGE)
    jobs = yaml.safe_load(pipeline(project, "github"))["jobs"].values()
    assert [len(job["strategy"]["matrix"]["job"]) for job in jobs if "exclude" in str(job)] == [256, 256, 104]
    (download,) = [step for step in list(jobs)[-2]["steps"] if "pattern" in step.get("with", ())]
    assert download["env"]["ACTIONS_ARTIFACT_MAX_ARTIFACT_COUNT"] > 4 * 616  # there is room for a second attempt


@pytest.mark.parametrize(("step", "installs"), [("RUN --mount=type=cache,target=/c true", True), ("RUN true", False)])
def test_gitlabs_own_runners_get_dockers_command_for_buildkit(project, step, installs):
    project.write("Dockerfile", f"FROM scratch\n{step}")
    project.write("requirements.txt", "six")
    image = {"registry": "example.invalid/ci", "dockerfile": "Dockerfile", "requirements": "requirements.txt"}
    project.matrix({"runtime": "auto", "image": image})
    script = yaml.safe_load(pipeline(project, "gitlab"))["build cpu"]["script"]
    assert ("docker-cli docker-buildx" in script[0]) == installs and "gpumatrix build" in script[-1]
    project.matrix(RICH)
    rules = yaml.safe_load(pipeline(project, "gitlab"))[".gpumatrix 1e3"]["rules"]
    assert max(len(rule.get("changes", ())) for rule in rules) == 50


def test_buildkite_takes_over_500_jobs_in_several_uploads(tmp_path):
    site = DynamicBuildkite(tmp_path)
    site.project.matrix({**HUGE, "ci": {"install": False}})
    (first,) = uploaded(pipeline(site.project, "buildkite"), {}, keys := set())
    site.work = tmp_path / "build"
    code, log = site.call(["bash", "-ec", first["command"]], site.build_variables("push") | {"BUILDKITE_JOB_ID": "1"})
    assert code == 0, log
    files = sorted(site.work.glob("upload-*"))
    steps = [step for file in files for step in uploaded(file.read_text(), {}, keys)]
    assert (len(files), sum(step.get("parallelism", 0) for step in steps)) == (2, 616)
    assert len(steps[-1]["depends_on"]) == 288
    passes("check-jsonschema", "--builtin-schema", "vendor.buildkite", "--default-filetype", "yaml", *files)


@pytest.mark.parametrize(
    ("system", "top", "said"),
    [
        ("gitlab", {"groups": {"g": {"tests": "t", "shards": 201}}}, "at most 200"),
        ("buildkite", {"groups": {f"g{i}": {"tests": "t", "shards": 500} for i in range(8)}}, "holds 4,000"),
        ("github", {"ci": {"setup": "echo ${{ github.head_ref }}"}}, "would expand"),
        (
            "github",
            {"targets": {"t": {"gpu": "any", "runners": runners("x", gpus=1)}}, "defaults": {"gpus": 2}},
            'needs 2 GPUs, and no github runner of target "t"',
        ),
        ("github", {"ci": {"install": True}}, "what pip installs gpumatrix from"),
        ("github", {"ci": {"nightly": "03:00"}}, "cron syntax"),
        ("github --dynamic", {}, "for Buildkite"),
        ("gitlab --start plan", {}, "first job of a gitlab pipeline"),
        ("gitlab --check nowhere.yml", {}, "gpumatrix ci gitlab > nowhere.yml"),
        ("jenkins", {}, "buildkite"),
    ],
)
def test_what_cannot_work_is_refused(project, system, top, said):
    project.matrix(top)
    refused = project.call("ci", *system.split())
    assert (refused.code, said in refused.output) == (2, True), refused


def test_a_job_without_its_plan_fails(project):
    for command in (["run"], ["report", "runs", "--all"]):
        lost = project.call(*command, "--ci-plan", "plan")
        assert (lost.code, "plan job did not finish" in lost.output) == (2, True), lost


def test_an_unreadable_last_report_is_done_without(project):
    project.env |= {"GITHUB_EVENT_NAME": "push", "GITHUB_OUTPUT": str(project.root / "output")}
    project.write(".gpumatrix/ci/report/report.json", '{"version": 99, "results": []}')
    started = project.call("ci", "github", "--start", "plan")
    assert (started.code, os.listdir(project.root / "plan")) == (0, ["plan.json"]), started
    assert "no earlier report" in started.output


def test_with_a_token_gitlab_gives_the_last_report_though_it_is_red(project):
    project.suite("def test_one(): assert 'GPUMATRIX_API_TOKEN' in os.environ")
    red = (project.run().out / "report.json").read_bytes()
    answers = {
        "/projects/1/pipelines": b'[{"id": 9}, {"id": 8}]',
        "/projects/1/pipelines/9/jobs": b'[{"id": 90, "name": "gpumatrix report"}]',  # cancelled, so with no artifact
        "/projects/1/pipelines/8/jobs": b'[{"id": 81, "name": "other"}, {"id": 80, "name": "gpumatrix report"}]',
        "/projects/1/jobs/80/artifacts/.gpumatrix/ci/report/report.json": red,
    }
    with Api(lambda path, headers: headers["PRIVATE-TOKEN"] == "t" and answers.get(path.partition("?")[0])) as api:
        project.env |= {"CI_API_V4_URL": api, "CI_PROJECT_ID": "1", "CI_DEFAULT_BRANCH": "main"}
        project.env["GPUMATRIX_API_TOKEN"] = "t"
        assert project.call("ci", "gitlab", "--start", "plan").code == 0
    assert project.run("--ci-plan", "plan").results["test_one"]["change"]["kinds"] == ["still-failing"]


def test_with_a_token_gitlab_gives_the_cache_of_a_red_pipeline_and_a_damaged_one_costs_only_warmth(project):
    project.with_gpus("H100")
    project.suite("def test_one(): pass")
    job = '[{"id": %d, "name": "gpumatrix cache hopper", "status": "%s"}]'
    answers = {
        "/projects/1/pipelines": b'[{"id": 9, "source": "merge_request_event"}, {"id": 8}, {"id": 7}]',
        "/projects/1/pipelines/9/jobs": (job % (90, "success")).encode(),
        "/projects/1/pipelines/8/jobs": (job % (80, "canceled")).encode(),
        "/projects/1/pipelines/7/jobs": (job % (70, "success")).encode(),
        "/projects/1/jobs/70/artifacts": b"no archive",
    }
    asked = []
    with Api(lambda path, sent: asked.append((path, sent)) or answers.get(path.partition("?")[0])) as api:
        project.env |= {"CI_API_V4_URL": api, "CI_PROJECT_ID": "1", "CI_DEFAULT_BRANCH": "main"}
        project.env["GPUMATRIX_API_TOKEN"] = "t"
        assert project.call("ci", "gitlab", "--start", "plan").code == 0
        run = project.run("--ci-plan", "plan", "--cache", ".gpumatrix/ci/cache/hopper")
    assert (run.code, "cache: hopper starts cold" in run.output) == (0, True), run
    assert [(path.split("/")[4], sent["PRIVATE-TOKEN"]) for path, sent in asked[-2:]] == [
        ("70", "t"),
        ("artifacts", "t"),
    ]


def test_a_scheduled_job_starts_cold_on_a_runner_that_keeps_its_own_caches(project):
    project.suite("def test_cold(): Path(os.environ['TRITON_CACHE_DIR'], 'kernel').touch(exist_ok=False)")
    assert [project.run().code for _ in range(2)] == [0, 1]
    project.env["GITHUB_EVENT_NAME"], project.env["GITHUB_OUTPUT"] = "schedule", os.devnull
    assert (started := project.call("ci", "github", "--start", "plan")).code == 0, started
    assert (run := project.run("--ci-plan", "plan")).code == 0, run


@pytest.mark.parametrize("system", SCHEMAS)
def test_the_cache_can_be_turned_off(project, system):
    project.matrix(PLAIN | {"ci": {"cache": False}})
    assert not re.search("ci/(cache|compiled)|keep-cache", pipeline(project, system))


def test_buildkite_takes_the_report_of_the_build_that_ended_last(tmp_path):
    site = DynamicBuildkite(tmp_path)
    site.work = tmp_path / "build"
    for name, hour in (("push", 4), ("night", 6)):
        site.finished.append({"id": name, "finished_at": f"2026-01-01T0{hour}:00:00Z"})
        site.project.write(f"../{name}/artifacts/1/.gpumatrix/ci/report/report.json", EMPTY_REPORT % name)
    with Api(site._answer) as api:
        env = {"BUILDKITE_REST_API_ENDPOINT": api, "GPUMATRIX_API_TOKEN": "t", "BUILDKITE_JOB_ID": "1"}
        _, log = site.call(["gpumatrix", "ci", "buildkite", "--start", "plan"], site.build_variables("push") | env)
    assert site.project.lines("plan/history.json") == [EMPTY_REPORT % "night"], log


@pytest.mark.slow
def test_history_and_a_nightly_groups_past_outlast_the_days_pipelines(project):
    project.matrix({"groups": {"unit": {"tests": "tests/unit"}, "slow": {"tests": "tests/slow", "optional": True}}})
    project.suite("def test_unit(): pass", "tests/unit/test_unit.py")
    project.suite("def test_slow(): assert False", "tests/slow/test_slow.py")
    last = ".gpumatrix/ci/report"
    for event, groups in (("schedule", "unit slow"), ("push", "unit"), ("push", ""), ("schedule", "unit slow")):
        project.env |= {"GITHUB_EVENT_NAME": event, "GITHUB_OUTPUT": str(project.root / "output")}
        assert project.call("ci", "github", "--start", "plan").code == 0
        shutil.rmtree(project.root / "runs", ignore_errors=True)
        for group in groups.split():
            project.run("--target", "cpu", "--group", group, "--ci-plan", "plan", out=f"runs/{group}")
        merged = project.call("report", "runs", "--all", "--ci-plan", "plan", "--out", last, out=last)
        assert {session["group"] for session in merged.report["history"]} == {"unit", "slow"}
    pasts = {name: result["past"]["outcomes"] for name, result in merged.results.items()}
    assert pasts == {"test_unit": "ppp", "test_slow": "ff"} and "has never passed" in merged.output


@needs_git
def test_submodules_are_checked_out_and_gitlab_starts_the_jobs_that_they_may_concern(project):
    project.write(".gitmodules", '[submodule "cutlass"]\npath = third party/cutlass\nurl = ../cutlass')
    project.matrix(paths="*.cuh")
    jobs = yaml.safe_load(pipeline(project, "github"))["jobs"].values()
    assert {job["steps"][0]["with"]["submodules"] for job in jobs} == {"recursive"}
    gitlab = yaml.safe_load(pipeline(project, "gitlab"))
    assert gitlab[".gpumatrix"]["variables"] == {"GIT_SUBMODULE_STRATEGY": "recursive"}
    assert "third party/cutlass" in gitlab[".gpumatrix unit"]["rules"][-1]["changes"]
    project.matrix({"ci": {"submodules": False}})
    assert "recursive" not in pipeline(project, "github") + pipeline(project, "gitlab")


def test_buildkites_report_keeps_to_5000_files_and_to_its_exit_code(project):
    command = interpolate(yaml.safe_load(pipeline(project, "buildkite")), {})["steps"][-1]["command"]
    logs = project.root / ".gpumatrix/ci/report/gpumatrix-logs"
    logs.mkdir(parents=True)
    for count, left in ((1, logs.name), (5001, f"{logs.name}.tgz")):
        for number in range(count):
            (logs / str(number)).touch()
        done = project.paste(f"set -e; buildkite-agent() {{ :; }}; gpumatrix() {{ return 3; }}\n{command}")
        assert (done.code, os.listdir(logs.parent)) == (3, [left]), done


def test_check_goes_by_meaning(project):
    text = pipeline(project, "github")
    (project.root / "saved.yml").write_bytes(
        ("# ours\n" + text.replace("'on'", "on")).replace("\n", "\r\n").encode("utf-16")
    )
    assert project.call("ci", "github", "--check", "saved.yml").code == 0
    project.matrix(shards=2)
    stale = project.call("ci", "github", "--check", "saved.yml")
    assert stale.code == 1 and "+          - {group: unit, shard: 2, of: 2}" in stale.output, stale


def test_by_default_jobs_install_this_very_commit(project):
    assert "expect gpumatrix on their PATH" in project.call("ci", "gitlab").output
    origin = {"url": "https://example.invalid/gpumatrix", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    project.write("gpumatrix-0.1.0.dist-info/METADATA", "Name: gpumatrix")
    project.write("gpumatrix-0.1.0.dist-info/direct_url.json", json.dumps(origin))
    assert "install --quiet git+https://example.invalid/gpumatrix@abc\n" in project.call("ci", "gitlab").output


@pytest.mark.skipif(
    not find_spec("ensurepip"), reason="a job's `python3 -m venv` needs ensurepip: install python3-venv"
)
@pytest.mark.slow
def test_jobs_install_gpumatrix_and_find_a_matrix_in_a_folder(project):
    wheel = write_wheel(project.root / "my wheels", "gpumatrix", "def main(): import sys; print(sys.argv[1:])")
    project.matrix({"ci": {"install": f"my wheels/{wheel.name}", "setup": r'echo "\$1 \\$HOME"'}})
    (project.root / "gpu $tests").mkdir()
    (project.root / "matrix.yaml").rename(project.root / "gpu $tests/matrix.yaml")
    commit_all(project.root)
    made = project.call("ci", "buildkite", cwd=project.root / "gpu $tests")
    command = interpolate(yaml.safe_load(made.output), {})["steps"][0]["command"]
    project.env["HOME"] = str(project.root)
    said = project.paste(command).output
    assert f"$1 \\{project.root}\n" in said and "'--matrix', 'gpu $tests/matrix.yaml']" in said, said
    assert "include-system-site-packages = true" in project.lines(".gpumatrix/ci/venv/pyvenv.cfg")


@pytest.mark.parametrize(
    ("pattern", "globs"),
    [
        ("csrc/", ["sub/**/csrc/**/*"]),
        ("*.cu", ["sub/**/*.cu"]),
        ("/src/core*", ["sub/src/core*", "sub/src/core*/**/*"]),
        ("a/**", ["sub/a/**/*"]),
        ("../lib/${x}", ["lib/??x?", "lib/??x?/**/*"]),
    ],
)
def test_gitlabs_globs_take_all_that_a_pattern_does(pattern, globs):
    assert list(as_globs(pattern, "sub")) == globs


def test_targets_that_share_an_image_share_its_build(project):
    project.write("Dockerfile", "FROM scratch")
    targets = {name: {"gpu": name, "image": {"dockerfile": "Dockerfile"}} for name in ("ada", "hopper")}
    targets |= {"blackwell": {"gpu": "blackwell"}, "cpu": {"gpu": "none", "image": {"registry": None}}}
    project.matrix({"runtime": "auto", "image": {"registry": "example.invalid/ci"}, "targets": targets})
    jobs = yaml.safe_load(pipeline(project, "gitlab"))
    needs = {name: job["needs"][1:] for name, job in jobs.items() if name.startswith("test")}
    assert list(needs.values()) == [["build ada"], ["build ada"], ["build blackwell"], []]
    assert "--target ada --target hopper --push" in jobs["build ada"]["script"][0]


def test_an_image_is_pushed_with_the_jobs_login_and_pulled_by_the_tests(tmp_path, monkeypatch):
    require_engine()
    (tmp_path / "users").write_text(ROBOT)
    monkeypatch.setenv("REGISTRY_AUTH", f"htpasswd: {{realm: test, path: {tmp_path / 'users'}}}")

    def forget(repository):
        with connect().client() as api:
            for image in api.images(repository, quiet=True):
                api.remove_image(image, force=True)

    site = DynamicBuildkite(tmp_path)
    site.env["DOCKER_HOST"] = os.environ["DOCKER_HOST"]
    with local_registry(tmp_path) as registry:
        # Empty, since a Python takes long to push. The test job gets as far as starting it.
        site.project.write("Dockerfile", f"FROM scratch\nCOPY matrix.yaml /{uuid.uuid4()}")
        image = {"dockerfile": "Dockerfile", "network": "host", "registry": registry}
        groups = {"unit": {"commands": "true"}}
        site.project.matrix({"runtime": "docker", "image": image, "groups": groups, "ci": {"install": False}})
        site.generate()
        site.env |= {"GPUMATRIX_REGISTRY_USER": "robot", "GPUMATRIX_REGISTRY_PASSWORD": "sesame"}
        site.after_each_job = lambda: forget(registry)
        build, _, test = site.run().log.partition("--- cpu unit")
    assert "(built, pushed)" in build and "Downloaded newer image" in test and "building gpumatrix" not in test
    assert not (site.folder / ".docker").exists()


def test_the_systems_own_registry_is_for_gpu_images_that_hold_no_secret(project):
    targets = {**PLAIN["targets"], "ada": {"gpu": "ada", "image": {"secrets": "INDEX_TOKEN"}}}
    project.matrix({"runtime": "auto", "targets": targets, "ci": {"registry": True}})
    jobs = yaml.safe_load(pipeline(project, "github"))["jobs"]
    access = {job["name"].split("$")[0]: job["permissions"].get("packages") for job in jobs.values()}
    assert [access.get(name) for name in ("build hopper", "hopper ", "ada ", "cpu ")] == ["write", "read", None, None]
    assert "gpumatrix build" not in pipeline(project, "buildkite")
    project.env |= {"GITHUB_SERVER_URL": "https://github.com", "GITHUB_REPOSITORY": "LinkedIn/_Liger..Kernel-"}
    project.env |= {"GITHUB_EVENT_NAME": "push", "GITHUB_OUTPUT": os.devnull}
    assert project.call("ci", "github", "--start", "plan").code == 0
    plan = json.loads((project.root / "plan/plan.json").read_text())
    assert plan["registry"] == "ghcr.io/linkedin/liger-kernel-gpumatrix"


@pytest.mark.slow
def test_gitlabs_own_registry_is_used_by_the_pipeline_alone(project, tmp_path, monkeypatch):
    require_engine()
    (tmp_path / "users").write_text(ROBOT)
    monkeypatch.setenv("REGISTRY_AUTH", f"htpasswd: {{realm: test, path: {tmp_path / 'users'}}}")
    project.write("Dockerfile", f"FROM scratch\nCOPY matrix.yaml /{uuid.uuid4()}")
    top = {"runtime": "docker", "image": {"dockerfile": "Dockerfile", "network": "host"}, "ci": {"registry": True}}
    project.matrix(top | {"targets": {"hopper": {"gpu": "hopper"}}})
    (command,) = yaml.safe_load(pipeline(project, "gitlab"))["build hopper"]["script"]
    with local_registry(tmp_path) as registry, Api(lambda *_: None) as api:
        host = registry.partition("/")[0]
        project.env |= {"CI_REGISTRY": host, "CI_REGISTRY_IMAGE": f"{host}/team/project", "CI_API_V4_URL": api}
        project.env |= {"CI_REGISTRY_USER": "robot", "CI_REGISTRY_PASSWORD": "sesame"}
        project.env |= {"CI_PROJECT_ID": "1", "CI_DEFAULT_BRANCH": "main", "DOCKER_HOST": os.environ["DOCKER_HOST"]}
        local = project.call("build")
        assert (local.code, host in local.output) == (0, False), local
        assert project.call("ci", "gitlab", "--start", ".gpumatrix/ci/plan").code == 0
        built = project.paste(command)
    assert re.search(rf"{host}/team/project/gpumatrix:\S+ \(\w+, pushed\)", built.output), built
    with connect().client() as engine:
        engine.remove_image(engine.images(f"{host}/team/project/gpumatrix", quiet=True)[0], force=True)
