import pytest

from gpumatrix.images.engine import connect
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.runtimes.container import ContainerExit
from gpumatrix.runtimes.docker import DockerRuntime
from gpumatrix.runtimes.interface import Launch
from support.containers import CPU, ask, matrix_in, read_all, tell, write_boot


@pytest.mark.slow
def test_it_builds_the_image_and_runs_a_suite_on_gpus(in_podman):
    fleet = in_podman.with_gpus("L4", "H100")
    in_podman.between_healthy_tests("def test_crash(): os.abort()")
    run = in_podman.run("--runtime", "auto")
    assert run.outcomes == {"test_before": "passed", "test_crash": "crashed", "test_after": "passed"}, run
    assert run.results["test_after"]["gpus"] == [fleet.uuids[1]]
    assert "runtime: docker, since Podman" in run.output
    assert "(present)" in in_podman.call("build").output


def test_users_endings_and_the_shell(in_podman, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    runtime = DockerRuntime(matrix_in(in_podman.root), connect(), write_boot(tmp_path))
    image = runtime.prepare(CPU, ImageSpec(name=in_podman.base_image, network="host"), print)
    container = runtime.start(Launch(image, (), "label", user="4321"))
    assert ask(container, "touch ~/new $TORCH_HOME/new; id -u") == "4321"
    with connect().client() as api:
        assert api.inspect_container(container._id)["HostConfig"]["PidsLimit"] == -1
    tell(container, "print('last'); sys.exit('went wrong')")
    assert (read_all(container), container.stop(30)) == (b"last\n", ContainerExit(1, detail="went wrong"))

    container = runtime.start(Launch(image, (), "label"))
    tell(container, "import time; time.sleep(600)")
    assert container.stop(0).exit_code == 137
    assert runtime.shell(Launch(image, (), "label"), "exit $CODE", {"CODE": "4"}) == 4
