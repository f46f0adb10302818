"""Applies a site's variables on the node where a task runs, and then becomes the task's command.

`python -m mlhpc.launch.supervisor.on_node mounts COUNT COMMAND...` runs outside a container, and expands the first
COUNT words of the command that starts it. `... task TASKS_PER_NODE COMMAND...` gives a task that has no agent the
environment that an agent would give it.
"""

import json
import os
import sys

from mlhpc.cluster import rank_env
from mlhpc.errors import MlhpcError
from mlhpc.formats.control import SITE_VARIABLE
from mlhpc.utils import variables


def rank_environment(site_env: dict[str, str], rank: int, ranks_per_node: int) -> dict[str, str]:
    """Return this process's environment, with the rank's place on its node and the site's variables."""
    inherited = {name: value for name, value in os.environ.items() if name != SITE_VARIABLE}
    place = {"LOCAL_RANK": str(rank % ranks_per_node), "LOCAL_WORLD_SIZE": str(ranks_per_node)}
    return variables.expand_all(site_env, inherited | place)


def main(step: str, count: str, *command: str) -> int:
    site_env, words, environment = json.loads(os.environ.get(SITE_VARIABLE, "{}")), list(command), dict(os.environ)
    try:
        if step == "task":
            environment = rank_environment(site_env, rank_env.discover().rank, int(count))
        else:
            known, end = variables.expand_all(site_env, environment), int(count)
            words[:end] = (variables.expand_path(word, "a mount of the container", known) for word in words[:end])
        os.execvpe(words[0], words, environment)
    except (MlhpcError, OSError) as error:
        cause = f"cannot start {words[0]}: {error.strerror}" if isinstance(error, OSError) else error
        print(f"mlhpc: error: {cause}", file=sys.stderr)
        return MlhpcError.exit_status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
