"""`--env`, from the command line to the tests and back into the reports."""

import pytest

TOKEN = "hf_kept-from-every-report"


@pytest.mark.parametrize("anywhere", [pytest.param("process", marks=pytest.mark.slow), "docker"], indirect=True)
def test_variables_reach_setup_collection_tests_and_the_repro_command(anywhere):
    project = anywhere
    project.env |= {"FROM_HOST": "the caller's", "HF_TOKEN": TOKEN}
    targets = {"cpu": {"gpu": "none", "env": {"MODE": "of the target"}}}
    entry = {"name": "one", "tests": "tests", "env": {"MODE": "of the entry"}}
    project.matrix({"targets": targets}, tests=[entry], setup='export IN_SETUP="$MODE"')
    project.suite("""
        ON_IMPORT = os.environ["MODE"]
        def test_shows():
            pytest.fail("|".join([ON_IMPORT, *map(os.getenv, ["IN_SETUP", "FROM_HOST", "HF_TOKEN", "EMPTY"])]) + ".")
    """)
    flags = ["--env", "MODE=a b=$c", "--env", "FROM_HOST", "--env=HF_TOKEN", "--env", "EMPTY="]
    result = project.run(*flags).results["test_shows"]
    seen = "a b=$c|a b=$c|the caller's|***|."
    assert seen in result["message"]
    assert "--env EMPTY= --env FROM_HOST --env HF_TOKEN --env 'MODE=a b=$c'" in result["repro"]
    assert not [path for path in (project.root / "out").rglob("*.*") if TOKEN in path.read_text()]
    if not project.base_image:
        assert seen in project.paste(result["repro"]).results["test_shows"]["message"]


@pytest.mark.slow
def test_runs_with_other_variables_are_neither_resumed_nor_merged(project):
    project.suite("def test_a(): pass\ndef test_b(): pass")
    project.env["BACKEND"] = "flash"
    assert project.run("--shard", "1/2", "--env", "BACKEND", out="one").code == 0
    project.env["BACKEND"] = "triton"
    resumed = project.run("--shard", "1/2", "--env", "BACKEND", "--resume", out="one")
    assert resumed.code == 2 and "different values of the variables that --env names" in resumed.output
    project.run("--shard", "2/2", "--env", "BACKEND=triton", out="two")
    merged = project.merge("one", "two")
    assert merged.code != 0 and "different variables (--env BACKEND and --env BACKEND=triton)" in merged.output


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        (f"DECLARED={TOKEN}", "give only `--env DECLARED`"),
        (f"HF_TOKEN={TOKEN}", "give only `--env HF_TOKEN`"),
        (TOKEN, "expected NAME=VALUE or NAME"),
        ("NOT_SET_ANYWHERE", "is not set here"),
        ("CUDA_VISIBLE_DEVICES=0", "for gpumatrix itself"),
    ],
)
def test_mistakes_are_refused_without_showing_a_value(project, word, advice):
    project.matrix(secrets=["DECLARED"])
    refused = project.call("plan", "--env", word)
    assert refused.code == 2 and advice in refused.output and TOKEN not in refused.output


def test_slurm_jobs_get_the_flag_without_the_callers_values(project):
    project.suite("def test_a(): pass")
    project.env["HF_TOKEN"] = TOKEN
    shown = project.call("submit", "--dry-run", "--env", "HF_TOKEN", "--env", "MODE=fast")
    assert "--env=HF_TOKEN --env=MODE=fast" in shown.output and TOKEN not in shown.output, shown
