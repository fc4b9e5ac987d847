"""Gives a Docker build its secrets as BuildKit's mounts, which are part of no layer and of no history."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

SCRIPT_NAME = "secrets.sh"
# Each of gpumatrix's own steps starts with it. A short value, or a line of a longer one, may be in any file by chance.
SCRIPT = rb"""
gpumatrix_start=$(($(date +%s) - 1))
for secret in /run/gpumatrix/secrets/*; do
    [ ! -f "$secret" ] || export "${secret##*/}=$(cat "$secret")"
done
gpumatrix_refuse_leaks() {
    [ $? = 0 ] || return
    set +ef
    cd /
    for secret in /run/gpumatrix/secrets/*; do
        [ -f "$secret" ] && [ "$(grep -c '' "$secret")" = 1 ] && grep -q '.\{12\}' "$secret" || continue
        leak=$(find / -xdev -path /run/gpumatrix -prune -o -type f -newerct "@$gpumatrix_start" \
            -exec grep -lF -f "$secret" {} + | head -n 1)
        [ -n "$leak" ] || continue
        echo "error: the secret ${secret##*/} would stay in the image, in $leak." \
            "Remove that file in the same step, or move a value that is no secret to image.args."
        exit 1
    done
}
trap gpumatrix_refuse_leaks EXIT
"""


def with_variables(dockerfile: str, names: Sequence[str]) -> str:
    """One of gpumatrix's own, in which each step has these variables, and fails if it leaves a value in a file."""
    mounts = [f"--mount=type=secret,id={name},target=/run/gpumatrix/secrets/{name}" for name in sorted(names)]
    mounts.append(f"--mount=type=bind,source={SCRIPT_NAME},target=/run/gpumatrix/{SCRIPT_NAME}")
    return re.sub(r"(?m)^RUN ", f"RUN {' '.join(mounts)} . /run/gpumatrix/{SCRIPT_NAME}; ", dockerfile)


def variables_by_id(ids: Iterable[str], names: Sequence[str]) -> dict[str, str]:
    """For a project's own Dockerfile, where the id `pip-token` may stand for PIP_TOKEN."""
    by_spelling = {name.upper(): name for name in names}
    loosely = {each: name for each in ids if (name := by_spelling.get(re.sub(r"[.-]", "_", each.upper())))}
    return loosely | {name: name for name in names}
