"""The command lines of the container runtimes."""

import re
import sys
from pathlib import Path

from mlhpc.core.config import schema
from mlhpc.errors import InputError
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Site


def python(site: Site) -> str:
    """Return the ranks' interpreter."""
    return site.python or ("python3" if site.container.runtime else sys.executable)


def mounts(request: Request) -> list[str]:
    """Return each mount as SOURCE:TARGET. A path in the settings is the same inside, unless the site mounts it."""
    given = [mount if ":" in mount else f"{mount}:{mount}" for mount in request.site.container.mounts]
    if request.site.container.runtime in (None, "shifter"):  # Shifter mounts the site's file systems itself
        return given
    settings, targets = request.settings, [mount.split(":")[1] for mount in given]
    values = schema.flat(settings)
    for key in (key for key, kind, _ in schema.walk(type(settings)) if kind is Path):
        for path in request.axes.get(key, [values.get(key)]):
            if path and not any(Path(path).is_relative_to(target) for target in targets):
                if re.search("[:,]", path):
                    raise InputError(f"a container cannot mount {path}, since it has a colon or a comma; change {key}")
                given.append(f"{path}:{path}")
    return given


def prefix(request: Request) -> list[str]:
    """Return the words that run a command in the container, unless srun starts the container itself."""
    container = request.site.container
    if container.runtime in ("apptainer", "singularity"):
        binds = [f"--bind={mount}" for mount in mounts(request)]
        return [container.runtime, "exec", *binds, *container.args, str(container.image)]
    if container.runtime == "shifter":
        volumes = [f"--volume={mount}" for mount in mounts(request)]
        return ["shifter", f"--image={container.image}", *volumes, *container.args]
    return []


def srun_options(request: Request) -> list[str]:
    container = request.site.container
    if container.runtime != "pyxis":
        return []
    return [f"--container-image={container.image}", f"--container-mounts={','.join(mounts(request))}", *container.args]
