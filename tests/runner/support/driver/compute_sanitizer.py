"""Stands in for compute-sanitizer. A test makes a finding by appending to the file that STUB_SANITIZER_LOG names.

It launches a kernel by running this program with `launch NAME`. STUB_SANITIZER picks a way to be broken.
"""

import ast
import os
import subprocess
import sys

KNOWN = "--tool --log-file --target-processes --launch-timeout --require-cuda-init --print-limit --padding"
KNOWN += " --report-api-errors --kernel-name"


def launch(kernel, options):
    """The diagnostic log is the file after the `$` in NVLOG_CONFIG_FILE."""
    wanted = options.get("--kernel-name", "").removeprefix("kns=")
    with open(os.environ["NVLOG_CONFIG_FILE"]) as settings, open(settings.readline()[2:-1], "a") as diagnostics:
        print(f"Tracking launch #1 (function {kernel})", file=diagnostics)
        if wanted in kernel and os.environ.get("STUB_SANITIZER") != "logs no launch":
            print("Setting up kernel launch for MemcheckTool", file=diagnostics)


if sys.argv[1] == "launch":
    launch(sys.argv[2], ast.literal_eval(os.environ["STUB_SANITIZER_OPTIONS"]))
    sys.exit(0)

words, options = sys.argv[1:], {}
while words[0].startswith("--"):
    name, _, value = words.pop(0).partition("=")
    if name not in KNOWN.split() or name in options:
        sys.exit(f"========= unrecognised or repeated option '{name}'")
    options[name] = value or words.pop(0)

broken = os.environ.get("STUB_SANITIZER")
with open(options["--log-file"], "w") as log:
    print("========= COMPUTE-SANITIZER", file=log)
    if broken == "unsupported":
        print("========= Error: Device not supported. Please refer to the documentation.", file=log)
    elif broken == "runs nothing":
        sys.exit(0)
    elif "sanitizer.proof:main" in words and "--kernel-name" not in options:
        launch("gpumatrix_planted_fault", options)
        print("========= Invalid __global__ write of size 4 bytes", file=log)
        print("=========     at gpumatrix_planted_fault+0x30", file=log)

env = {**os.environ, "STUB_SANITIZER_LOG": options["--log-file"], "STUB_SANITIZER_OPTIONS": repr(options)}
env["STUB_SANITIZER_PROGRAM"] = sys.argv[0]
if broken != "detached":
    env["LD_PRELOAD"] = os.path.join(os.path.dirname(sys.argv[0]), "libsanitizer-collection.so")
sys.exit(0 if subprocess.run(words, env=env).returncode == 0 else 9)
