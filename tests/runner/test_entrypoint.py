"""An ENTRYPOINT that activates an environment gives it to builds and tests. An application is never started."""

import json
import os
import shlex
import subprocess

import pytest

from gpumatrix.images.entrypoint import find_activation
from support.containers import write_wheel
from support.engine import require_engine
from support.project import Project
from support.services import apptainer_env, use_podman

SCRIPTS = {
    "/usr/bin/activates": '#!/usr/bin/env bash\nset -ef\nsource activate.sh\n\nexec "$@"\n',
    "/banner": '#!/bin/bash\ncat banner\nif [[ $# -eq 0 ]]; then\n  exec "/bin/bash"\nelse\n  exec "$@"\nfi\n',
    "/app/hook.sh": 'export PATH=/env/bin:$PATH\n"$@" # the command\n',
    "/onward": '#!/bin/sh\nexec /banner "$@" 2>/tmp/log',
    "/conda": '#!/bin/sh\nexec "${MAMBA_EXE}" run -n test \\\n  "${@:-bash}"',
    "/cases": '#!/bin/sh\ncase "$1" in\n  serve) exec server ;;\n  *) exec "$@" ;;\nesac',
    "/serves": '#!/bin/sh\nretry() {\n  "$@"\n}\n# exec "$@"\nexec python3 -m server "$@"',
    "/prepends": '#!/bin/sh\nset -- server "$@"\nexec "$@"',
    "/shifts": '#!/bin/sh\n. "/envs/$1"; shift; exec "$@"',
    "/loops": '#!/bin/sh\nexec /loops "$@"',
    "/app/main.py": '#!/usr/bin/python3\nusage = """\nexec "$@"\n"""',
}
WHOLE = object()


@pytest.mark.parametrize(
    ("entrypoint", "wrapper"),
    [
        *(
            (script, WHOLE)
            for script in ("activates", "/banner", "/onward", "/conda", "/cases", "/bin/bash -e hook.sh")
        ),
        ("activates python app.py", "activates"),
        ("tini -g -- env A=1 /banner", "env A=1 /banner"),
        ("/opt/conda/bin/conda run --no-capture-output -n test", WHOLE),
        ("micromamba run -p /env python app.py", "micromamba run -p /env"),
        ("pixi run -e test", WHOLE),
        ("""bash -c '. /env && exec "$@"' --""", WHOLE),
        ("""bash -c '. /env && exec "$0" "$@"'""", WHOLE),
        ("""sh -c '. /env; exec "$@"'""", """sh -c '. /env; exec "$@"' sh"""),
        ("bash --login -c", """bash -lc 'exec "$@"' sh"""),
        *((application, "") for application in ("", "vllm serve", "python main.py", "./main.py", "uv run main.py")),
        *((script, "") for script in ("/serves", "/prepends", "/shifts test", "/loops", "/absent")),
        *((shell, "") for shell in ("tini --", "bash", "bash -c", "sh -c 'python main.py'")),
    ],
)
def test_which_part_activates(entrypoint, wrapper):
    config = {"Entrypoint": shlex.split(entrypoint), "WorkingDir": "/app", "Env": ["PATH=/bin:/usr/bin"]}

    def read(paths):
        return next((SCRIPTS[path] for path in (path.replace("/./", "/") for path in paths) if path in SCRIPTS), "")

    found = find_activation(config, read, None)
    assert list(found.words) == shlex.split(entrypoint if wrapper is WHOLE else wrapper)


ACTIVATES = """\
    #!/bin/bash
    echo '{"op": "a banner"'; cat
    export PATH=/opt/env/bin:$PATH WORD=$'it\\'s\\n$(false)' BOTH=image CUDA_VISIBLE_DEVICES=7 LD_LIBRARY_PATH=/opt/lib
    unset STALE
    . ~/.bashrc
    cd /
    exec "$@"
"""
SUITE = """
    def test_environment():
        import extra
        assert sys.prefix == "/opt/env" and extra.__file__.startswith("/opt/env/") and os.getcwd() == "/workspace"
        assert (os.environ["WORD"], os.environ["BOTH"], os.getenv("STALE")) == ("it's\\n$(false)", "group", None)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and os.environ["RC"] == "read"
"""


def with_image(project, steps, words, commands=None, **image):
    project.write("Dockerfile", f"FROM {project.base_image}\n{steps}\nENTRYPOINT {json.dumps(words)}")
    group = {"commands": commands} if commands else {}
    project.matrix({"image": {"dockerfile": "Dockerfile", "network": "host", **image}}, env={"BOTH": "group"}, **group)


def test_a_command_gets_its_environment(in_docker):
    in_docker.write("activates", ACTIVATES).chmod(0o755)
    steps = "COPY activates /opt/\nRUN useradd -m own && echo export RC=read > ~own/.bashrc\nUSER own"
    with_image(in_docker, steps, ["/opt/activates"], commands="echo ${PATH%%:*} $BOTH $RC $HOME > seen")
    run = in_docker.run()
    home = "/gpumatrix/home" if os.getuid() else "/root"
    assert (run.code, in_docker.lines("seen")) == (0, [f"/opt/env/bin group read {home}"]), run


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["docker", "podman", "apptainer"])
def test_the_build_the_tests_the_shell_and_doctor_get_its_environment(tmp_path, tmp_path_factory, monkeypatch, runtime):
    project = Project(tmp_path, use_podman(monkeypatch) if runtime == "podman" else require_engine())
    flags = ["--runtime", "apptainer"] if runtime == "apptainer" else []
    if flags:
        project.env |= apptainer_env(project.env["PATH"], tmp_path_factory)
    project.write("activates", ACTIVATES).chmod(0o755)
    project.write("requirements.txt", f"./{write_wheel(project.root, 'extra').name}")
    steps = "RUN python3 -m venv /opt/env && ln -s /opt/activates /usr/bin/linked\nCOPY activates /opt/\nENV STALE=1"
    steps += "\nRUN useradd -m own && echo export RC=read > ~own/.bashrc\nUSER own"
    with_image(project, steps, ["linked", "python", "app.py"], requirements="requirements.txt")
    project.suite(SUITE)
    run = project.run(*flags)
    assert run.outcomes == {"test_environment": "passed"}, run
    typed = project.write("typed", 'echo "$BOTH $(command -v python)" > seen')
    with typed.open() as stdin:
        shell = project.finish(project.start("shell", *flags, stdin=stdin))
    assert project.lines("seen") == ["group /opt/env/bin/python"], shell
    assert "a container started" in project.call("doctor", *flags).output


def test_one_that_fails_is_named_and_can_be_turned_off(in_docker):
    in_docker.write("fails", '#!/bin/sh\nset -e\nls /no/such/folder\nexec "$@"').chmod(0o755)
    for entrypoint, code in ((None, 3), (False, 0)):
        with_image(in_docker, "COPY fails /", ["/fails"], commands="true", entrypoint=entrypoint)
        run = in_docker.run()
        assert run.code == code, run
        assert code == 0 or ("/no/such/folder" in run.output and "image.entrypoint: false" in run.output), run
        if code:
            said = in_docker.call("doctor").output
            assert "/no/such/folder" in said and "fix: The image's ENTRYPOINT failed." in said, said


def test_it_cannot_take_the_driver_off_the_library_path():
    config = {"Entrypoint": ["env", "LD_LIBRARY_PATH=/opt/lib"]}
    command = find_activation(config, str, True).around(["printenv", "LD_LIBRARY_PATH"], libraries=["/a b", "/opt/lib"])
    assert subprocess.run(command, capture_output=True, text=True).stdout == "/a b:/opt/lib\n"
