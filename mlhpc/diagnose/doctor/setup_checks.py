"""Checks of how the job is set up: its ranks, software, devices, binding, MPI and folders."""

import os
import re
import statistics
from collections import Counter

from mlhpc.cluster.rank_env import MPI_LAUNCHERS
from mlhpc.core.config.settings import GPU_BACKENDS
from mlhpc.diagnose.doctor.check_results import (
    FAIL,
    LEAVE_OUT,
    OK,
    SKIP,
    WARN,
    CheckResult,
    CheckResults,
    Evidence,
    few,
    grouped,
    name_ranks,
    span,
)
from mlhpc.diagnose.doctor.examination import Answers, good, shares
from mlhpc.diagnose.doctor.options import absent_nodes, listed
from mlhpc.utils.text import byte_size, counted

_MUST_MATCH = ("mlhpc", "python", "torch", "numpy")
_TORCH_FLOOR = (2, 4)
_ROOM = 10**9  # bytes
_NETWORK_FILE_SYSTEMS = re.compile(r"nfs\d?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|dvs|fuse\.(daos|sshfs)")


def ranks(evidence: Evidence) -> CheckResults:
    peers, options, place = evidence.peers, evidence.options, evidence.place
    for reason, ranks in grouped({rank: str(lost) for rank, lost in peers.lost.items()}).items():
        yield CheckResult(FAIL, f"{evidence.where(ranks)} {reason}", LEAVE_OUT, evidence.some(ranks))
    came = {rank: peers.nodes[rank] for rank in (*peers.links, *peers.lost)}
    blamed = 2 * len(came) >= peers.size  # where most are missing, the fault is more likely with the few
    cut_off = [rank for rank in peers.absent if rank in peers.unreachable]
    if cut_off:
        detail = f"for {evidence.where(cut_off)}, the leading rank {peers.unreachable[cut_off[0]]}"
        remedy = "check the node's network, firewall and name resolution, or leave it out"
        yield CheckResult(FAIL, detail, remedy, evidence.nodes(cut_off) if blamed else [])
    if missing := [rank for rank in peers.absent if rank not in peers.unreachable]:
        nodes = [node for node in absent_nodes(options, place, came) if node not in evidence.nodes(cut_off)]
        nodes = list(dict.fromkeys(evidence.nodes(missing) + nodes))
        detail = (
            f"no word from {name_ranks(missing, nodes)}: "
            f"frozen, not started within {options.patience:g} s (timeout.start), or unable to see {options.folder}"
        )
        remedy = f"{LEAVE_OUT}; if that folder is not shared, give out=FOLDER, one that is"
        yield CheckResult(FAIL, detail, remedy, nodes if blamed else [])
    started = "" if place.launcher == "none" else f", started by {place.launcher}"
    yield CheckResult(OK, f"{counted(peers.size, 'rank')} on {counted(evidence.node_count, 'node')}{started}")
    if peers.size == 1 and len(job := listed("SLURM_JOB_NODELIST")) > 1 and not options.nodes:
        remedy = "check them all with `srun --ntasks-per-node=1 mlhpc doctor`"
        yield CheckResult(WARN, f"only 1 of the job's {len(job)} nodes was checked", remedy)


def versions(evidence: Evidence) -> CheckResults:
    yield from evidence.errors(evidence.found.facts, "cannot look at the node", LEAVE_OUT)
    versions = {rank: facts["versions"] for rank, facts in evidence.facts.items()}
    names = dict.fromkeys(name for own in versions.values() for name in own)
    for name in names:
        values = {rank: own.get(name, "none") for rank, own in versions.items()}
        remedy = "give all nodes one environment or container, on a folder that they share"
        remedy = remedy if name not in ("kernel", "GPU driver") else "ask the site whether that is intended"
        yield from evidence.differences(name, values, FAIL if name in _MUST_MATCH else WARN, remedy)
    for version, ranks in grouped({rank: own.get("torch", "") for rank, own in versions.items()}).items():
        if version and tuple(map(int, re.findall(r"\d+", version)[:2])) < _TORCH_FLOOR:
            detail = f"torch {version} on {few(evidence.nodes(ranks))} is too old"
            yield CheckResult(FAIL, detail, "install torch 2.4 or later", evidence.some(ranks))
    for own in list(versions.values())[:1]:
        yield CheckResult(OK, ", ".join(f"{name} {own[name]}" for name in (*_MUST_MATCH, "GPU driver") if name in own))


def devices(evidence: Evidence) -> CheckResults:
    settings, devices = evidence.options.settings, evidence.devices
    remedy = "run `python -c 'import torch; torch.cuda.device_count()'` there; fix the install or the driver"
    yield from evidence.errors(evidence.found.devices, "torch does not start", remedy)
    nodes, counts = evidence.peers.by_node(sorted(devices)), {}
    for node, ranks in nodes.items():  # a rank may be shown only its own GPU
        ids = {gpu["id"] for rank in ranks for gpu in devices[rank]["gpus"]}
        most = max(len(devices[rank]["gpus"]) for rank in ranks)
        unnamed = len(ranks) if most == 1 else most
        counts[node] = unnamed if None in ids else len(ids)
    demand = None
    if settings.device in GPU_BACKENDS:
        demand = f"device={settings.device}"
    elif settings.backend in GPU_BACKENDS.values():
        demand = f"backend={settings.backend}"
    usual = statistics.median_high(counts.values()) if counts else 0
    if short := [node for node, count in counts.items() if count < usual]:
        detail = f"of GPUs, {few(f'{node} has {counts[node]}' for node in short)}, where the others have {usual}"
        yield CheckResult(FAIL, detail, LEAVE_OUT, short)
    elif none := [rank for node, ranks in nodes.items() if not counts[node] for rank in ranks]:
        built = all(devices[rank]["runtime"] for rank in none)
        cause = "no GPU is visible" if built else "this torch has no GPU support"
        remedy = "ask for GPUs (srun --gres=gpu:N), and check the driver" if built else "install a GPU build of torch"
        if demand:
            yield CheckResult(
                FAIL, f"{demand}, but {cause} on {few(evidence.nodes(none))}", remedy, evidence.some(none)
            )
        elif settings.device == "auto" and any(evidence.facts[rank]["gpu_driver"] for rank in none):
            yield CheckResult(WARN, f"there is a GPU driver, but {cause}: runs would use the CPU", remedy)
    if crowded := [node for node, ranks in nodes.items() if 0 < counts[node] < len(ranks) and node not in short]:
        detail = f"{len(nodes[crowded[0]])} ranks share {counted(counts[crowded[0]], 'GPU')} on {few(crowded)}"
        yield CheckResult(FAIL, detail, "start one rank per GPU, and show each its own or all of the node's")
    names = {rank: (own["gpus"] or [{"name": own["processor"]}])[0]["name"] for rank, own in devices.items()}
    remedy = "the slowest sets the pace; choose nodes of one kind (site.constraint)"
    yield from evidence.differences("the device", names, WARN, remedy)
    memory = {evidence.peers.nodes[rank]: facts["memory"] for rank, facts in evidence.facts.items()}
    typical = statistics.median_high(memory.values()) if memory else 0
    if small := [node for node, size in memory.items() if size < 0.95 * typical]:
        detail = f"{few(small)} has {byte_size(memory[small[0]])} of memory, and the others {byte_size(typical)}"
        yield CheckResult(WARN, detail, "a module may have failed; tell the site")
    for name in list(grouped(names))[:1]:
        what = f"{usual} x {name}" if usual else f"no GPU in use; {name}"
        yield CheckResult(OK, f"{what}, {byte_size(typical)} of memory")


def binding(evidence: Evidence) -> CheckResults:
    facts, nodes = evidence.facts, evidence.peers.by_node(sorted(evidence.facts))
    own, crowded, confined, idle = dict[int, int](), list[str](), list[str](), []
    for node, ranks in nodes.items():
        own |= shares(facts, ranks)
        whole, used = facts[ranks[0]]["node_cores"] or 0, 0
        for rank in ranks:
            used |= facts[rank]["cores"]
        # Ranks with one mask need as many cores in it.
        tight = any(mask.bit_count() < count for mask, count in Counter(facts[r]["cores"] for r in ranks).items())
        if tight or used.bit_count() < len(ranks):
            (confined if whole >= len(ranks) else crowded).append(node)
        elif 4 * used.bit_count() <= whole and evidence.place.launcher != "none":
            idle.append((node, used.bit_count(), whole))
    more = "give srun --cpus-per-task=N, or mpiexec --bind-to none"
    if confined:
        yield CheckResult(FAIL, f"several ranks are bound to the same core on {few(confined)}", more)
    if crowded:
        yield CheckResult(WARN, f"there are more ranks than cores on {few(crowded)}", "start fewer ranks per node")
    if idle:
        detail = f"the ranks may use only {idle[0][1]} of {idle[0][2]} cores on {few(node for node, *_ in idle)}"
        yield CheckResult(WARN, detail, more)
    if lone := [rank for rank, devices in evidence.devices.items() if devices["gpus"] and own[rank] < 2]:
        yield CheckResult(WARN, f"no core is left for the loaders of {evidence.where(lone)}", more)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    key, threads = "threads", evidence.options.settings.threads
    if threads is None and asked.isdecimal():
        key, threads = "OMP_NUM_THREADS", int(asked)
    if own and threads and threads > min(own.values()):
        detail = f"{key} is {threads}, but a rank has only {counted(min(own.values()), 'core')}"
        yield CheckResult(WARN, detail, f"lower {key}, or leave it unset")
    if len(evidence.peers.links) == evidence.peers.size and len({len(ranks) for ranks in nodes.values()}) > 1:
        detail = f"nodes have {span(map(len, nodes.values()))} ranks"
        yield CheckResult(WARN, detail, "spread them evenly, with srun --ntasks-per-node=N or mpiexec -ppn N")
    if own:
        yield CheckResult(OK, f"ranks per node: {span(map(len, nodes.values()))}; cores per rank: {span(own.values())}")


def mpi(evidence: Evidence) -> CheckResults:
    answers, launcher, size = evidence.found.mpi, evidence.place.launcher, evidence.peers.size
    needed = evidence.options.settings.backend == "mpi"
    status, aside = (FAIL, "") if needed else (WARN, "; only backend=mpi needs this")
    remedy = "use the mpiexec of the library that mpi4py loads, or give srun its --mpi= option (`srun --mpi=list`)"
    if not answers:
        if needed and size > 1 and launcher not in MPI_LAUNCHERS:
            yield CheckResult(FAIL, f"backend=mpi, but {launcher} starts no MPI world", "use mpiexec or srun")
        yield CheckResult(SKIP, "MPI needs every rank" if needed else "not tried; backend=mpi would insist on it")
        return
    install = "install 'mlhpc[mpi]' and load the site's MPI"
    yield from evidence.errors(answers, "MPI does not start", f"{install}; {remedy}{aside}", status)
    worlds = good(answers)
    if size == 1:
        for world in worlds.values():
            programs, library = (bool(re.search("Open ?(MPI|RTE)", world[key])) for key in ("said", "library"))
            if world["said"] and programs != library:
                detail = f"mpi4py loads {world['library']}, but {world['mpiexec']} belongs to another MPI"
                yield CheckResult(status, detail, remedy + aside)
            yield CheckResult(OK, f"mpi4py loads {world['library']}; start the doctor under the launcher to try them")
    elif odd := [rank for rank, world in worlds.items() if (world["rank"], world["size"]) != (rank, size)]:
        world = worlds[odd[0]]
        seen = f"{world['library']} sees rank {world['rank']} of {world['size']}"
        detail = f"{launcher} made rank {odd[0]} of {size}, but {seen}"
        yield CheckResult(status, detail, remedy + aside)
    elif worlds:
        yield CheckResult(OK, f"{worlds[min(worlds)]['library']} sees the launcher's {size} ranks")


def _room(evidence: Evidence, answers: Answers, least: int, remedy: str) -> CheckResults:
    if tight := {rank: answer for rank, answer in good(answers).items() if answer["free"] < least}:
        worst = min(tight.values(), key=lambda answer: answer["free"])
        detail = f"{worst['path']} has only {byte_size(worst['free'])} free on {few(evidence.nodes(tight))}"
        yield CheckResult(WARN, detail, remedy)


def shared_folders(evidence: Evidence) -> CheckResults:
    folders, folder, data = evidence.found.folders, evidence.options.folder, evidence.options.settings.data.dir
    remedy = "choose an out that every node may write to, or have the site fix the mount"
    yield from evidence.errors(folders["out"], f"cannot write to {folder}", remedy)
    yield from _room(evidence, folders["out"], _ROOM, "make room for logs and checkpoints, or choose another out")
    remedy = "check data.dir, and that its file system is mounted on every node"
    yield from evidence.errors(folders.get("data", {}), f"cannot read {data}", remedy)
    for answer in list(good(folders["out"]).values())[:1]:
        detail = f"{folder} ({answer['kind']}, {byte_size(answer['free'])} free) is writable"
        yield CheckResult(OK, detail + (f", and {data} readable" if data else "") + ", on every node that came")


def scratch_folders(evidence: Evidence) -> CheckResults:
    folders, stage = evidence.found.folders, evidence.options.settings.data.stage_dir
    key, scratch, memory = "data.stage_dir" if stage else "TMPDIR", folders["scratch"], folders.get("memory", {})
    remedy = f"set {key} to a folder on each node's own disk"
    yield from evidence.errors(scratch, f"cannot write to {stage or 'the temporary folder'}", remedy)
    yield from _room(
        evidence, scratch, _ROOM, "make room with `mlhpc data stage --clean`" if stage else "make room there"
    )
    if remote := [rank for rank, answer in good(scratch).items() if _NETWORK_FILE_SYSTEMS.fullmatch(answer["kind"])]:
        answer = scratch[remote[0]]
        yield CheckResult(WARN, f"{answer['path']} is on {answer['kind']} on {few(evidence.nodes(remote))}", remedy)
    remedy = "NCCL and MPI use it between the ranks of a node; enlarge it (docker --shm-size)"
    yield from evidence.errors(memory, "cannot write to /dev/shm", remedy, WARN)
    yield from _room(evidence, memory, _ROOM, remedy)
    if answers := [answer for kind in (scratch, memory) for answer in good(kind).values()]:
        least = {answer["path"]: answer["free"] for answer in sorted(answers, key=lambda answer: -answer["free"])}
        yield CheckResult(OK, few(f"{path} has {byte_size(free)} free" for path, free in least.items()))
