"""A stand-in for the agent that runs shell commands, and other small parts for the tests of images and runtimes."""

from __future__ import annotations

import json
import time
import zipfile
from pathlib import Path

from gpumatrix.matrix.gpu_spec import parse_capability
from gpumatrix.matrix.model import Matrix, Target

CPU = Target("cpu", None)
ADA = Target("ada", parse_capability("ada"))
HOPPER = Target("hopper", parse_capability("hopper"))
BLACKWELL = Target("blackwell", parse_capability("blackwell"))

_BOOT = """
import json, subprocess, sys
for line in sys.stdin:
    request = json.loads(line)
    if "python" in request:
        exec(request["python"])
        continue
    done = subprocess.run(request["shell"], shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    print(json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)
"""


def write(path: Path, content: str | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_boot(folder: Path) -> Path:
    return write(folder / "agent" / "boot.py", _BOOT)


def matrix_in(root: Path, **keys) -> Matrix:
    root.mkdir(parents=True, exist_ok=True)
    return Matrix(root / "matrix.yaml", {}, {}, **keys)


def write_wheel(folder: Path, name: str, source: str = "", version: str = "1.0") -> Path:
    """A package of one module, whose function `main` is also a command of the same name."""
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(zipfile.ZipInfo(member), text)
    return path


def tell(container, python: str) -> None:
    container.write(json.dumps({"python": python}).encode() + b"\n")


def ask(container, command: str) -> str:
    container.write(json.dumps({"shell": command}).encode() + b"\n")
    answer = b""
    while not answer.endswith(b"\n"):
        data = container.read()
        assert data, container.stop(0)
        answer += data
    code, output, errors = json.loads(answer)
    assert code == 0, output + errors
    return output.strip()


def read_all(container) -> bytes:
    return b"".join(iter(container.read, b""))


def eventually(condition) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
