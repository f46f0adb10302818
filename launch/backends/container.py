"""The command lines of the container runtimes."""

import os
import re
import sys
from pathlib import Path

from mlhpc.core.config import schema
from mlhpc.errors import InputError
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Site
from mlhpc.utils import variables

ON_NODE = "mlhpc.launch.supervisor.on_node"
_DIFFER_BY_NODE = ("HOSTNAME", "SLURMD_NODENAME", "SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "LOCAL_RANK")


def python(site: Site) -> str:
    """Return the ranks' interpreter."""
    return site.python or ("python3" if site.container.runtime else sys.executable)


def _staging_mount(path: str) -> str:
    """Cut a staging folder off after its last variable. The rest may not exist yet, as in `$TMPDIR/mlhpc`."""
    folder = Path(path)
    while variables.names(str(folder.parent)) and not variables.names(folder.name):
        folder = folder.parent
    return str(folder)


def mounts(request: Request) -> list[str]:
    """Return each mount as SOURCE:TARGET, not yet expanded. A path in the settings is the same inside the container."""
    given = [mount if ":" in mount else f"{mount}:{mount}" for mount in request.site.container.mounts]
    if request.site.container.runtime in (None, "shifter"):  # Shifter mounts the site's file systems itself
        return given
    settings, targets = request.settings, [mount.split(":")[1] for mount in given]
    values = schema.flat(settings)
    for key in (key for key, kind, _ in schema.walk(type(settings)) if kind is Path):
        for value in filter(None, request.axes.get(key, [values.get(key)])):
            path = _staging_mount(value) if key == "data.stage_dir" else variables.escaped(value)
            if not any(Path(path).is_relative_to(target) for target in targets):
                if re.search("[:,]", path):
                    raise InputError(f"a container cannot mount {value}, since it has a colon or a comma; change {key}")
                given.append(f"{path}:{path}")
    names = variables.names(" ".join(given))
    if request.site.container.runtime == "pyxis" and (own := [name for name in names if name in _DIFFER_BY_NODE]):
        raise InputError(f"Pyxis mounts the same folders on all nodes, so ${own[0]} cannot be in one; mount its parent")
    return given


def prefix(request: Request) -> list[str]:
    """Return the prefix that runs a command in the container, unless srun starts the container itself."""
    container = request.site.container
    if container.runtime in (None, "pyxis"):
        return []
    image, arguments = variables.escaped(str(container.image)), map(variables.escaped, container.args)
    if container.runtime == "shifter":
        words = ["shifter", f"--image={image}", *(f"--volume={mount}" for mount in mounts(request)), *arguments]
    else:
        words = [str(container.runtime), "exec", *(f"--bind={mount}" for mount in mounts(request)), *arguments, image]
    if any(map(variables.names, words)):
        return [sys.executable, "-m", ON_NODE, "mounts", str(len(words)), *words]
    return [variables.expand(word, {}) for word in words]


def srun_options(request: Request) -> list[str]:
    """Return the options for Pyxis. They hold for all nodes of a step, so their variables are expanded on this one."""
    container = request.site.container
    if container.runtime != "pyxis":
        return []
    environment = variables.expand_all(request.site.env, os.environ)
    expanded = variables.expand_path(",".join(mounts(request)), "a mount of the container", environment)
    return [f"--container-image={container.image}", f"--container-mounts={expanded}", *container.args]
