"""Copying each node's share of the data to its own disk.

Every rank stages the samples of its own shard, and reads those of all ranks on its node. The copy is in the packed
format, so records are inflated and parsed once.
"""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mlhpc import rules
from mlhpc.cluster import mounts
from mlhpc.core.config.settings import Settings
from mlhpc.core.data import packed, shares
from mlhpc.core.data.sampler import Sampler, fixed_placement, validation_share
from mlhpc.core.data.shares import Part
from mlhpc.core.data.source import SPLITS, Data
from mlhpc.core.distributed.world import World
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.utils import files
from mlhpc.utils.parallel import in_parallel
from mlhpc.utils.text import byte_size

_PART_BYTES = 2**29
_FEWEST_PARTS = 16  # per rank and split, for parallel copying and for a share that fits in part
_USABLE = 0.95  # of the free space
_COPIED, _REUSED, _LEFT_OUT, _STOPPED = range(4)  # places in the counts that the ranks sum


@dataclass(frozen=True)
class Outcome:
    """Samples, summed over all ranks."""

    copied: int
    reused: int
    left_out: int

    def __str__(self) -> str:
        rest = f"; {self.left_out:,} did not fit, and are read in place" if self.left_out else ""
        return f"staged {self.copied + self.reused:,} samples ({self.reused:,} from a verified earlier copy){rest}"


class Staging:
    """Stages this rank's share. All ranks create it together before the cache flush; it refuses what cannot work."""

    def __init__(self, name: str, settings: Settings, data: Data, world: World) -> None:
        assert settings.data.stage_dir is not None and data.train is not None
        self._settings, self._world, self._origins = settings, world, data.sources
        self._root = root = settings.data.stage_folder()
        self._partial = settings.rules == "3.0.0"
        files.check_writable(root, "the staged data (data.stage_dir)")
        root.mkdir(parents=True, exist_ok=True)
        in_memory = world.group.count(mounts.file_system(root) in mounts.IN_MEMORY) > 0
        self.timed = rules.staging_is_timed(settings.rules, in_memory)
        # A timed copy may not serve another run, and generated data differs from run to run.
        self.private = self.timed or not settings.data.given

        def identify() -> tuple[str, list[int]]:
            origins = [(f"{source.path(0).resolve()}{source.selection}", source.count) for source in self._origins]
            sizes = list(map(packed.record_bytes, self._origins))
            key = packed.digest([origins, sizes, settings.data.stage_seed, os.getuid(), versions.PACKED_FILE.version])
            return secrets.token_hex(12) if self.private else key, sizes

        key, self._sizes = world.from_root(identify)
        ending = shares.PRIVATE * self.private
        folders = {rank: root / f"{shares.PREFIX}{name}-{key}-{rank}of{world.size}{ending}" for rank in world.node}
        self._folder = folders[world.rank]
        self._placement = fixed_placement(data.train.count, settings.data.stage_seed)
        parts = {rank: self._cut(rank, folder) for rank, folder in folders.items()}
        self._parts = parts[world.rank]
        on_node = [part for own in parts.values() for part in own]
        train, validation = (
            shares.Staged(origin, [part for part in on_node if part.source == which])
            for which, origin in enumerate(self._origins)
        )
        self.data = Data(train, validation, data.facts, data.deviations)

        shares.clean(root, f"*{shares.PRIVATE}")  # left by runs that were killed
        self._room = self._check_room(on_node)
        self._in_use = shares.use(self._folder)

    def confine(self, sampler: Sampler) -> Sampler:
        """Return a sampler under which each node keeps to its share."""
        world = self._world
        return sampler if world.node_count == 1 else sampler.confined(self._placement, world.node)

    def _cut(self, rank: int, folder: Path) -> list[Part]:
        ranks, held_out = self._world.size, self._origins[1].count
        mine = [self._placement[rank::ranks], np.array(validation_share(held_out, rank, ranks), int)]
        parts = []
        for which, (split, indices) in enumerate(zip(SPLITS, mine, strict=True)):
            size, indices = self._sizes[which], np.sort(indices)
            length = max(1, min(_PART_BYTES // size, -(-len(indices) // _FEWEST_PARTS)))
            for start in range(0, len(indices), length):
                chosen = indices[start : start + length]
                path = folder / f"{split}-{start // length:05}{packed.SUFFIX}"
                parts.append(Part(path, which, chosen, size * len(chosen) + 8192))
        return parts

    def _check_room(self, on_node: list[Part]) -> float:
        """Check the disk's free space, and return how many bytes this rank may add."""
        lacking = [part for part in on_node if not part.path.exists()]
        needed, free = sum(part.size for part in lacking), _USABLE * shutil.disk_usage(self._root).free
        self._world.group.barrier()  # nobody writes before all have looked
        if needed <= free:
            return float("inf")
        room = free / len(self._world.node)
        if self._partial and (len(lacking) < len(on_node) or room >= min(part.size for part in lacking)):
            return room
        raise InputError(
            f"data.stage_dir {self._root} has {byte_size(free)} to spare, but this node's share needs "
            f"{byte_size(needed)}; make room (`mlhpc data stage --clean`), use more nodes, or do not stage"
        )

    def _stage(self, part: Part) -> tuple[int, int]:
        """Stage one part. Return which of an `Outcome`'s counts its samples belong to, and their number."""
        origin = self._origins[part.source]
        label = part.label(origin)
        if part.path.exists():
            if part.is_intact(label):
                return _REUSED, len(part.indices)
            part.path.unlink()
        try:
            packed.write(part.path, map(origin.stored, part.indices), label)
        except OSError as error:
            if error.errno in shares.NO_ROOM and self._partial:
                return _LEFT_OUT, len(part.indices)
            remedy = "make room there, use more nodes, or leave data.stage_dir out"
            raise InputError(f"cannot write {part.path}: {error.strerror}; {remedy}") from None
        finally:
            origin.release()
        return _COPIED, len(part.indices)

    def copy(self, stopping: Callable[[], bool], progress: Callable[[int, int], None]) -> Outcome | None:
        """Copy this rank's share, and wait for all ranks. Return the outcome, or None if any was asked to stop."""
        world, counts = self._world, [0, 0, 0, 0]
        with shares.writing(self._folder, world.watchdog.progress):
            files.remove_leftovers(self._folder)
            chosen, room = [], self._room
            for part in self._parts:
                cost = 0 if part.path.exists() else part.size
                if cost <= room:
                    chosen.append(part)
                    room -= cost
                else:
                    counts[_LEFT_OUT] += len(part.indices)
            workers = self._settings.data.stage_workers or min(2 * world.cores, 8)
            with contextlib.closing(in_parallel(self._stage, chosen, min(workers, len(chosen)))) as results:
                for done, (kind, samples) in enumerate(results, 1):
                    counts[kind] += samples
                    world.watchdog.progress()
                    progress(done, len(chosen))
                    if stopping():
                        counts[_STOPPED] = 1
                        break
        *totals, stopped = world.group.read(world.group.all_reduce(torch.tensor(counts, device=world.hardware.device)))
        if not stopped and not totals[_COPIED] + totals[_REUSED]:
            raise world.agreed(InputError(f"data.stage_dir {self._root} is full; make room there, or leave it out"))
        return None if stopped else Outcome(*totals)

    def close(self) -> None:
        self._in_use.close()
        if self.private:
            shutil.rmtree(self._folder, ignore_errors=True)
