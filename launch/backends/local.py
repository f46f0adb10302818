"""Starting ranks on this machine, with no launcher."""

from collections.abc import Sequence

from mlhpc.formats.control import JobSpec
from mlhpc.launch.backends.base import Backend, Handle, Processes


class _Agents(Processes):
    def end(self) -> None:
        self.abandon()  # an agent would take SIGTERM for a request to stop cleanly


class LocalBackend(Backend):
    starts_per_second = 200.0
    names_ranks = True

    def launcher(self, hosts: Sequence[str], tasks_per_node: int, name: str) -> list[str]:
        return []

    def start(self, spec: JobSpec, index: int, seed: int, slot: int) -> Handle:
        shared = self.environment() | {"MLHPC_RANKS": str(self.layout.ranks)}
        environments = [shared | {"MLHPC_RANK": str(rank)} for rank in range(self.layout.ranks)]
        return _Agents(self.command(spec.path, index, seed, slot), environments, spec.files(index).output)
