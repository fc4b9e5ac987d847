"""`image.stage`: one stage of a Dockerfile, which depends only on what it needs."""

import uuid

import pytest

from gpumatrix.changed_since import Triggers
from gpumatrix.errors import UsageError
from gpumatrix.images.engine import connect
from gpumatrix.images.recipe import make_recipe
from gpumatrix.matrix.load import load_matrix
from support.matrices import matrix_text, mistakes_in

STAGES = """
ARG KIND=small
FROM scratch AS docs
COPY docs /docs
FROM scratch AS base-small
COPY small /
FROM scratch AS base-large
COPY large /
FROM scratch
COPY numbered /
from --platform=linux/amd64 \\
    base-${KIND} as Test
COPY --from=3 /numbered /
FROM base-$UNKNOWN AS unsure
FROM scratch AS mounting
RUN --mount=from=later,target=/x <<END
FROM docs
END
FROM test AS later
COPY later /
"""
FILES = ("docs", "small", "large", "numbered", "later")


def load(project, **keys):
    project.write("Dockerfile", STAGES)
    for name in FILES:
        project.write(name, name)
    project.matrix({"image": {"dockerfile": "Dockerfile", **keys}}, paths="src/")
    return load_matrix(project.root / "matrix.yaml")


def recipe_of(matrix):
    return make_recipe(matrix.targets["cpu"], matrix.groups["unit"].images["cpu"], matrix.root)


@pytest.mark.parametrize(
    ("keys", "needed"),
    [
        ({"stage": "docs"}, {"docs"}),
        ({"stage": "test"}, {"small", "numbered"}),
        ({"stage": "TEST", "args": {"KIND": "large"}}, {"large", "numbered"}),
        ({"stage": "unsure"}, {"docs", "small", "large", "numbered"}),
        ({"stage": "mounting"}, {"small", "numbered", "later"}),
    ],
)
def test_only_the_files_of_the_needed_stages_count(project, keys, needed):
    matrix = load(project, **keys)
    assert set(recipe_of(matrix).files) == needed
    assert {name for name in FILES if not Triggers(matrix).untouched_by([name])} == needed


def test_an_edit_to_another_stage_rebuilds_nothing(project):
    matrix = load(project, stage="test")
    before = recipe_of(matrix).address
    project.write("Dockerfile", STAGES.replace("COPY docs /docs", "RUN a\nRUN b") + "RUN c")
    assert recipe_of(matrix).address == before


def test_mistakes(project, tmp_path):
    with pytest.raises(UsageError, match=r'no stage "tset". Did you mean "test"\? It has docs, base-small'):
        recipe_of(load(project, stage="tset"))
    (mistake,) = mistakes_in(tmp_path, matrix_text(top="image: {stage: test}"))
    assert 'add "dockerfile"' in mistake


@pytest.mark.parametrize("flag", ["", "--chmod=644"], ids=["classic", "BuildKit"])
def test_the_engine_builds_it_and_not_the_stages_around_it(in_docker, flag):
    in_docker.env["PATH"] = f"/usr/bin:{in_docker.env['PATH']}"  # the client that was installed with the engine
    in_docker.write("data", uuid.uuid4().hex)
    stages = ["FROM scratch AS broken\nCOPY absent /", f"FROM scratch\nCOPY {flag} data /"]
    stages += ["FROM scratch AS test\nCOPY --from=1 /data /\nLABEL stage=test", "FROM test\nLABEL stage=last"]
    in_docker.write("Dockerfile", "\n".join(stages))
    in_docker.matrix({"image": {"dockerfile": "Dockerfile", "stage": "test", "network": "host"}})
    built = in_docker.call("build")
    assert built.code == 0, built
    with connect().client() as api:
        assert api.inspect_image(built.output.split()[-2])["Config"]["Labels"]["stage"] == "test"
