import os
import shutil

import pytest

from gpumatrix.errors import UsageError
from gpumatrix.images.architectures import architecture_flags, base_image
from gpumatrix.images.progress import BuildProgress, Cancellation
from gpumatrix.images.recipe import make_recipe, repository
from gpumatrix.images.requirements import gather_requirements
from gpumatrix.matrix.gpu_spec import parse_capability
from gpumatrix.matrix.image import ImageSpec
from gpumatrix.matrix.model import Target
from support.containers import ADA, BLACKWELL, CPU, HOPPER, write, write_wheel


def address(root, target=HOPPER, **keys):
    return make_recipe(target, ImageSpec(requirements=(root / "tests/req.txt",), **keys), root).address


def own(root, target=HOPPER, **keys):
    return make_recipe(target, ImageSpec(dockerfile=root / "Dockerfile", **keys), root)


@pytest.mark.parametrize(
    ("target", "keys", "base"),
    [
        (CPU, {}, "ubuntu:24.04"),
        (CPU, {"cuda": "13.0.2"}, "nvidia/cuda:13.0.2-runtime-ubuntu24.04"),
        (BLACKWELL, {"flavor": "devel"}, "nvidia/cuda:13.0.3-devel-ubuntu24.04"),
        (Target("volta", parse_capability("volta")), {}, "nvidia/cuda:12.9.1-runtime-ubuntu24.04"),
        (ADA, {"cuda": "12.4.1"}, "nvidia/cuda:12.4.1-runtime-ubuntu22.04"),
        (ADA, {"base": "mine:1", "cuda": "12.4.1"}, "mine:1"),
    ],
)
def test_base_image(target, keys, base):
    assert base_image(target, ImageSpec(**keys)) == base


def test_flags_follow_the_target_and_what_its_cuda_can_build():
    assert architecture_flags(BLACKWELL, None) == {"TORCH_CUDA_ARCH_LIST": "10.0;10.3", "CUDAARCHS": "100;103"}
    assert architecture_flags(BLACKWELL, "12.8.1") == {"TORCH_CUDA_ARCH_LIST": "10.0", "CUDAARCHS": "100"}
    assert architecture_flags(CPU, "13.0.2") == {}


def test_flags_keep_the_suffix_of_architecture_specific_code():
    flags = architecture_flags(Target("t", parse_capability("8.9,sm_90a,10.0a")), None)
    assert flags == {"TORCH_CUDA_ARCH_LIST": "8.9;9.0a;10.0a", "CUDAARCHS": "89;90a;100a"}


def test_a_bare_registry_gets_a_repository():
    assert repository("localhost:5000/") == "localhost:5000/gpumatrix"
    assert repository("example.test/team/ci") == "example.test/team/ci"


def test_address_is_the_same_in_another_checkout_with_other_line_ends(tmp_path):
    first, second = tmp_path / "a", tmp_path / "somewhere else"
    write(first / "tests/req.txt", f"-r ../base.txt\n{write_wheel(first / 'vendor', 'one')}\n")
    write(first / "base.txt", "six\n")
    shutil.copytree(first, second)
    write(second / "tests/req.txt", f"-r ../base.txt\r\n{write_wheel(first / 'vendor', 'one')}\r\n".encode("utf-16"))
    write(second / "tests/test_new.py", "")
    os.utime(second / "base.txt", (0, 0))
    assert address(first) == address(second, network="host", registry="example.test/x")


def test_each_key_of_the_recipe_changes_the_address(tmp_path):
    write(tmp_path / "tests/req.txt", "six\n")
    changes = [{}, {"cuda": "12.8.1"}, {"flavor": "devel"}, {"apt": ("git",)}, {"run": ("true",)}, {"base": "x"}]
    changes += [{"args": {"A": "1"}}, {"args": {"A": "2"}}, {"args": {"CUDAARCHS": "90a"}}, {"target": ADA}]
    assert len({address(tmp_path, **keys) for keys in changes}) == len(changes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("-r more/a.txt", "tests/more/a.txt"),
        ("-rmore/a.txt", "deep.txt"),
        ("--requirement=more/a.txt  # café", "deep.txt"),
        ("--constraint \\\r\n  more/a.txt", "deep.txt"),
        ("-c 'with space.txt'", "tests/with space.txt"),
        ("vendor/one-1.0-py3-none-any.whl[x] ; os_name == 'posix'", "vendor/one-1.0-py3-none-any.whl"),
        ("one @ file:vendor/one-1.0-py3-none-any.whl", "vendor/one-1.0-py3-none-any.whl"),
        ("--no-index -f ../vendor", "vendor/one-1.0-py3-none-any.whl"),
        ("-e ./lib#egg=lib", "lib/lib.py"),
    ],
)
def test_a_change_to_what_the_requirements_name_changes_the_address(tmp_path, line, changed, encoding):
    write(tmp_path / "tests/req.txt", f"{line}\r\n".encode(encoding))
    write(tmp_path / "tests/more/a.txt", "-c ../../deep.txt")
    for name in ("deep.txt", "tests/with space.txt", "lib/lib.py", "vendor/one-1.0-py3-none-any.whl"):
        write(tmp_path / name, "six\n")
    before = address(tmp_path)
    write(tmp_path / "lib/__pycache__/lib.pyc", "")
    assert address(tmp_path) == before
    write(tmp_path / changed, "six==1.16.0\n")
    assert address(tmp_path) != before


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("six\n# café\n".encode("latin-1"), "req.txt:2: the file is not valid UTF-8 text; save it as UTF-8"),
        ("# coding: cp1252\n-f café\n".encode("cp1252"), "req.txt:2: the file is not valid UTF-8 text"),
        ("# coding: latin-1\n-f café\n".encode(), "req.txt declares the encoding latin-1. Save it as UTF-8"),
    ],
)
def test_requirements_in_a_legacy_encoding_are_not_guessed_at(tmp_path, saved, message):
    write(tmp_path / "tests/req.txt", saved)
    with pytest.raises(UsageError, match=message):
        address(tmp_path)


@pytest.mark.parametrize("text", ["# coding: latin-1\nsix\n", "# -*- coding: UTF-8 -*-\nsix  # café\n"])
def test_a_coding_line_that_changes_nothing_is_accepted(tmp_path, text):
    write(tmp_path / "tests/req.txt", text.encode())
    assert address(tmp_path)


def test_what_is_not_on_disk_is_left_to_pip(tmp_path):
    text = (
        "--extra-index-url https://example.test/simple\n-f https://example.test/\n-r https://example.test/r.txt\n"
        "a[b]>=1 ; sys_platform != 'x/y'\nb @ https://example.test/b.whl\n-e git+https://example.test/c#egg=c\n"
        "d==1 \\\n  --hash=sha256:ab\n# -r missing.txt\n-f ${WHEELS}\n"
    )
    files = gather_requirements([write(tmp_path / "r.txt", text)], tmp_path)
    assert files["1-r.txt"].decode().strip() == text.strip()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("-e .", r"req.txt:2: '\.' is the project itself.*\n.*install: true"),
        (".[test]", "is the project itself"),
        ("--editable=..", "is the project itself"),
        ("mine @ file:.", "is the project itself"),
        ("-r absent.txt", r"absent.txt \(named by .*req.txt:2\)"),
        ("-r req.txt", "in a circle"),
        ("./absent.whl", "req.txt:2: ./absent.whl does not exist"),
        ("-r 'open", "Close the quote"),
    ],
)
def test_mistakes_in_requirements(tmp_path, line, complaint):
    write(tmp_path / "tests/req.txt", f"six\n{line}\n")
    with pytest.raises(UsageError, match=complaint):
        address(tmp_path)


@pytest.mark.parametrize(
    ("instructions", "copied"),
    [
        ("RUN cat a.txt", ""),
        ("copy --chown=1:1 a.txt \\\n# comment\n  /b.txt /x/", "a.txt b.txt"),
        ('ADD ["*.txt", "https://example.test/x", "/x/"]', "a.txt b.txt"),
        ("COPY src /x", "src/keep.log src/m.py"),
        ("COPY ./*/m.py /x", "src/m.py"),
        ("ARG D=tests\nENV F=${D}/test_a.py\nCOPY $F /x", "tests/test_a.py"),
        ("ARG WHICH=a\nCOPY ${WHICH}.txt /x", "b.txt"),
        ("COPY --from=other a.txt /x", ""),
        ("COPY link /x", "b.txt link"),
        ("RUN --mount=type=bind,source=a.txt,target=/a --mount=type=cache,target=/c true", "a.txt"),
        ("RUN <<END\nCOPY a.txt /x\nEND\nCOPY b.txt /x", "b.txt"),
        ("COPY $UNKNOWN /x", "a.txt b.txt link src/keep.log src/m.py tests/test_a.py"),
    ],
)
def test_an_own_dockerfile_depends_on_what_it_copies(tmp_path, instructions, copied):
    ours = ".gpumatrix/state", "src/gpumatrix-cache-1/kernels.pack"
    for name in ("a.txt", "b.txt", "src/m.py", "src/x.log", "src/keep.log", "tests/test_a.py", *ours):
        write(tmp_path / name, name)
    (tmp_path / "link").symlink_to("b.txt")
    write(tmp_path / ".dockerignore", "\ufeff**/*.log\r\n# comment\r\n!src/keep.log\r\n/Dockerfile\r\n.dockerignore")
    write(tmp_path / "Dockerfile", f"FROM x\n{instructions}\n")
    files = own(tmp_path, args={"WHICH": "b"}).files
    assert sorted(name for name, path in files.items() if not path.is_dir()) == copied.split()


@pytest.mark.parametrize(
    ("text", "buildkit"),
    [
        ("FROM x\nCOPY --from=y --chown=1 a b\nRUN ls --all && echo $((1<<2))", False),
        ("# syntax=frontend\nFROM x", True),
        ("FROM x\nRUN --mount=type=cache,target=/c true", True),
        ("FROM x\nCOPY --chmod=755 a b", True),
        ("FROM x\nRUN <<END\ntrue\nEND", True),
    ],
)
def test_buildkit_is_used_only_where_needed(tmp_path, text, buildkit):
    write(tmp_path / "Dockerfile", text)
    assert own(tmp_path).buildkit is buildkit


def test_targets_share_an_own_dockerfile_unless_it_asks_for_their_flags(tmp_path):
    write(tmp_path / "Dockerfile", "FROM x\n")
    assert own(tmp_path, ADA).address == own(tmp_path, HOPPER).address
    assert own(tmp_path, ADA).env["CUDAARCHS"] == "89"
    write(tmp_path / "Dockerfile", "FROM x\nARG CUDAARCHS\n")
    assert own(tmp_path, ADA).address != own(tmp_path, HOPPER).address
    assert own(tmp_path, ADA).args == {"CUDAARCHS": "89"}
    write(tmp_path / "Dockerfile", "FROM nvidia/cuda:12.8.1-devel-ubuntu24.04\nARG CUDAARCHS\n")
    assert own(tmp_path, BLACKWELL).args == {"CUDAARCHS": "100"}


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("E: harmless\nStep 2/2 : RUN check || echo error: no\nworking", "exit code 1"),
        ("\x1b[91merror: no kernel\n\x1b[0m+ make || echo error: no\n", "error: no kernel"),
        pytest.param("error: early\n" + "noise\n" * 100, "error: early", id="scrolled-away"),
    ],
)
def test_the_reason_comes_from_the_output_of_the_step_that_failed(output, reason):
    progress = BuildProgress(print, Cancellation())
    progress.feed(output)
    assert str(progress.failure("failed", "exit code 1")).splitlines()[0] == f"failed: {reason}"
