"""The `mount`, `mounts` and `caches` keys."""

from __future__ import annotations

import posixpath
from pathlib import Path

from gpumatrix.matrix import values
from gpumatrix.matrix.fields import Field
from gpumatrix.matrix.model import Mount

_FOLDER_FORM = "an absolute path in the container, other than /"
_MOUNT_FORM = '"SOURCE:/DESTINATION", optionally with ":ro", or a mapping of source, destination and read_only'


def read_project_mount(field: Field) -> str | bool:
    form = f"true, false or {_FOLDER_FORM}"
    written = field.text(form)
    if written.lower() in values.BOOLEANS:
        return values.boolean(field)
    return _container_path(field, written, form)


def read_mounts(field: Field, root: Path) -> tuple[Mount, ...]:
    mounts: dict[str, Mount] = {}
    for item in field.items():
        mount = item.read(lambda item: _mount_mapping(item, root) if item.is_mapping else _mount_text(item, root))
        if mount is not None and mounts.setdefault(mount.destination, mount) != mount:
            item.complain(f'something else is already mounted at "{mount.destination}"; choose another destination')
    return tuple(mounts.values())


def read_cache(field: Field) -> str:
    form = 'an absolute folder in the container, or one under "~/"'
    written = field.text(form)
    if written.startswith("~/"):
        return "~" + _container_path(field, written[1:], form)
    return _container_path(field, written, form)


def _mount_text(field: Field, root: Path) -> Mount:
    parts = [part.strip() for part in field.text(_MOUNT_FORM).split(":")]
    mode = parts.pop().lower() if len(parts) == 3 else "rw"
    if len(parts) != 2 or not parts[0] or mode not in ("ro", "rw"):
        raise field.expected(_MOUNT_FORM)
    return Mount(values.host_path(root, parts[0]), _container_path(field, parts[1], _MOUNT_FORM), mode == "ro")


def _mount_mapping(field: Field, root: Path) -> Mount | None:
    keys = field.section(
        {
            "source": lambda child: values.host_path(root, child.text("a path on the host")),
            "destination": lambda child: _container_path(child, child.text(_FOLDER_FORM), _FOLDER_FORM),
            "read_only": values.boolean,
        },
        required=["source", "destination"],
    ).values
    return Mount(**keys) if keys.keys() >= {"source", "destination"} else None


def _container_path(field: Field, written: str, form: str) -> str:
    inside = posixpath.normpath(written).lstrip("/")
    if not written.startswith("/") or not inside:
        raise field.expected(form)
    return "/" + inside
