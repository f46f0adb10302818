"""From what was measured to the checks, their remedies and the nodes to leave out."""

import os
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlhpc.analysis.doctor.examination import MPI_LAUNCHERS, Answers, Findings, good, shares, weak_links
from mlhpc.analysis.doctor.links import Message
from mlhpc.analysis.doctor.panel import Panel
from mlhpc.analysis.doctor.plan import Plan, absent_nodes, listed
from mlhpc.core.files import in_units
from mlhpc.core.launcher import Placement

FORMAT = 1
OK, SKIP, WARN, FAIL = _STATUSES = "ok", "skip", "warn", "fail"
_MUST_MATCH = ("mlhpc", "python", "torch", "numpy")
_TORCH_FLOOR = (2, 4)
_SKEW_WARN, _SKEW_FAIL = 0.1, 1.0  # seconds
_ROOM = 10**9  # bytes
_NETWORK_FILE_SYSTEMS = re.compile(r"nfs\d?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|dvs|fuse\.(daos|sshfs)")
_LEAVE_OUT = "leave the node out, and tell the site"


@dataclass(frozen=True)
class Remark:
    """A check is the worst of its remarks."""

    status: str
    detail: str
    remedy: str = ""
    exclude: Sequence[str] = ()


Remarks = Iterator[Remark]


def few(names: Iterable[object]) -> str:
    unique = list(map(str, dict.fromkeys(names)))
    return ", ".join(unique[:8]) + (f" and {len(unique) - 8} more" if len(unique) > 8 else "")


def _grouped(values: Mapping[int, Any]) -> dict[Any, list[int]]:
    """The ranks that have each value, the commonest first."""
    groups: dict[Any, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def _span(values: Iterable[float], form: str = "g") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (ordered[0], ordered[-1])))


class _Judge:
    def __init__(self, plan: Plan, place: Placement, panel: Panel, found: Findings) -> None:
        self._plan, self._place, self._panel, self._found = plan, place, panel, found
        self._facts, self._devices = good(found.facts), good(found.devices)
        self._node_count = len(panel.by_node(sorted({*panel.links, *panel.lost})))

    def _nodes(self, ranks: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(self._panel.nodes[rank] for rank in ranks if rank in self._panel.nodes))

    def _where(self, ranks: Sequence[int]) -> str:
        nodes = self._nodes(ranks)
        return f"rank{'s' * (len(ranks) > 1)} {few(ranks)}{f' on {few(nodes)}' if nodes else ''}"

    def _some(self, ranks: Iterable[int]) -> list[str]:
        """The nodes to leave out for a fault, which is not theirs if all have it."""
        nodes = self._nodes(ranks)
        return nodes if len(nodes) < self._node_count else []

    def _errors(self, answers: Answers, what: str, remedy: str, status: str = FAIL) -> Remarks:
        failed = {rank: answer["error"] for rank, answer in answers.items() if "error" in answer}
        for error, ranks in list(_grouped(failed).items())[:4]:
            yield Remark(status, f"{what} on {few(self._nodes(ranks))}: {error}", remedy, self._some(failed))

    def _differences(self, name: str, values: Mapping[int, Any], status: str, remedy: str) -> Remarks:
        groups = _grouped(values)
        if len(groups) > 1:
            usual, *others = groups.values()
            odd = self._some(rank for ranks in others for rank in ranks) if 2 * len(usual) > len(values) else []
            kinds = (f"{value} on {few(self._nodes(ranks))}" for value, ranks in list(groups.items())[:4])
            yield Remark(status, f"{name} differs: {', but '.join(kinds)}", remedy, odd)

    def ranks(self) -> Remarks:
        panel, plan, place = self._panel, self._plan, self._place
        for reason, ranks in _grouped({rank: str(lost) for rank, lost in panel.lost.items()}).items():
            yield Remark(FAIL, f"{self._where(ranks)} {reason}", _LEAVE_OUT, self._some(ranks))
        came = {rank: panel.nodes[rank] for rank in (*panel.links, *panel.lost)}
        blamed = 2 * len(came) >= panel.size  # where most are missing, the fault is more likely with the few
        cut_off = [rank for rank in panel.absent if rank in panel.unreachable]
        if cut_off:
            detail = f"for {self._where(cut_off)}, the leading rank {panel.unreachable[cut_off[0]]}"
            remedy = "check the node's network, firewall and name resolution, or leave it out"
            yield Remark(FAIL, detail, remedy, self._nodes(cut_off) * blamed)
        if missing := [rank for rank in panel.absent if rank not in panel.unreachable]:
            nodes = [node for node in absent_nodes(plan, place, came) if node not in self._nodes(cut_off)]
            nodes = list(dict.fromkeys(self._nodes(missing) + nodes))
            detail = (
                f"no word from rank{'s' * (len(missing) > 1)} {few(missing)}{f' on {few(nodes)}' if nodes else ''}: "
                f"frozen, not started within {plan.patience:g} s (timeout.start), or unable to see {plan.folder}"
            )
            remedy = f"{_LEAVE_OUT}; if that folder is not shared, give out=FOLDER, one that is"
            yield Remark(FAIL, detail, remedy, nodes * blamed)
        started = "" if place.launcher == "none" else f", started by {place.launcher}"
        yield Remark(OK, f"{panel.size} rank(s) on {self._node_count} node(s){started}")
        if panel.size == 1 and len(job := listed("SLURM_JOB_NODELIST")) > 1 and not plan.nodes:
            remedy = "check them all with `srun --ntasks-per-node=1 mlhpc doctor`"
            yield Remark(WARN, f"only 1 of the job's {len(job)} nodes was checked", remedy)

    def versions(self) -> Remarks:
        yield from self._errors(self._found.facts, "cannot look at the node", _LEAVE_OUT)
        versions = {rank: facts["versions"] for rank, facts in self._facts.items()}
        names = dict.fromkeys(name for own in versions.values() for name in own)
        for name in names:
            values = {rank: own.get(name, "none") for rank, own in versions.items()}
            remedy = "give all nodes one environment or container, on a folder that they share"
            remedy = remedy if name not in ("kernel", "GPU driver") else "ask the site whether that is intended"
            yield from self._differences(name, values, FAIL if name in _MUST_MATCH else WARN, remedy)
        for version, ranks in _grouped({rank: own.get("torch", "") for rank, own in versions.items()}).items():
            if version and tuple(map(int, re.findall(r"\d+", version)[:2])) < _TORCH_FLOOR:
                detail = f"torch {version} on {few(self._nodes(ranks))} is too old"
                yield Remark(FAIL, detail, "install torch 2.4 or later", self._some(ranks))
        for own in list(versions.values())[:1]:
            yield Remark(OK, ", ".join(f"{name} {own[name]}" for name in (*_MUST_MATCH, "GPU driver") if name in own))

    def devices(self) -> Remarks:
        settings, devices = self._plan.settings, self._devices
        remedy = "run `python -c 'import torch; torch.cuda.device_count()'` there; mend the install or the driver"
        yield from self._errors(self._found.devices, "torch does not start", remedy)
        nodes, counts = self._panel.by_node(sorted(devices)), {}
        for node, ranks in nodes.items():  # a rank may be shown only its own GPU
            ids = {gpu["id"] for rank in ranks for gpu in devices[rank]["gpus"]}
            most = max(len(devices[rank]["gpus"]) for rank in ranks)
            counts[node] = len(ids) if None not in ids else max(most, len(ranks) * (most == 1))
        demand = "device=cuda" if settings.device == "cuda" else "backend=nccl" if settings.backend == "nccl" else None
        usual = statistics.median_high(counts.values()) if counts else 0
        if short := [node for node, count in counts.items() if count < usual]:
            detail = f"{few(f'{node} has {counts[node]}' for node in short)} GPU(s), where the others have {usual}"
            yield Remark(FAIL, detail, _LEAVE_OUT, short)
        elif none := [rank for node, ranks in nodes.items() if not counts[node] for rank in ranks]:
            built = all(devices[rank]["runtime"] for rank in none)
            cause = "no GPU is visible" if built else "this torch has no GPU support"
            remedy = (
                "ask for GPUs (srun --gres=gpu:N), and check the driver" if built else "install a GPU build of torch"
            )
            if demand:
                yield Remark(FAIL, f"{demand}, but {cause} on {few(self._nodes(none))}", remedy, self._some(none))
            elif settings.device == "auto" and any(self._facts[rank]["gpu_driver"] for rank in none):
                yield Remark(WARN, f"there is a GPU driver, but {cause}: runs would use the CPU", remedy)
        if crowded := [node for node, ranks in nodes.items() if 0 < counts[node] < len(ranks) and node not in short]:
            detail = f"{len(nodes[crowded[0]])} ranks share {counts[crowded[0]]} GPU(s) on {few(crowded)}"
            yield Remark(FAIL, detail, "start one rank per GPU, and show each its own or all of the node's")
        names = {rank: (own["gpus"] or [{"name": own["processor"]}])[0]["name"] for rank, own in devices.items()}
        remedy = "the slowest sets the pace; choose nodes of one kind (site.constraint)"
        yield from self._differences("the device", names, WARN, remedy)
        memory = {self._panel.nodes[rank]: facts["memory"] for rank, facts in self._facts.items()}
        typical = statistics.median_high(memory.values()) if memory else 0
        if small := [node for node, size in memory.items() if size < 0.95 * typical]:
            detail = f"{few(small)} has {in_units(memory[small[0]])} of memory, and the others {in_units(typical)}"
            yield Remark(WARN, detail, "a module may have failed; tell the site")
        for name in list(_grouped(names))[:1]:
            what = f"{usual} x {name}" if usual else f"no GPU in use; {name}"
            yield Remark(OK, f"{what}, {in_units(typical)} of memory")

    def binding(self) -> Remarks:
        facts, nodes = self._facts, self._panel.by_node(sorted(self._facts))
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
            elif 4 * used.bit_count() <= whole and self._place.launcher != "none":
                idle.append((node, used.bit_count(), whole))
        more = "give srun --cpus-per-task=N, or mpiexec --bind-to none"
        if confined:
            yield Remark(FAIL, f"several ranks are bound to the same core on {few(confined)}", more)
        if crowded:
            yield Remark(WARN, f"there are more ranks than cores on {few(crowded)}", "start fewer ranks per node")
        if idle:
            detail = f"the ranks may use only {idle[0][1]} of {idle[0][2]} cores on {few(node for node, *_ in idle)}"
            yield Remark(WARN, detail, more)
        if lone := [rank for rank, devices in self._devices.items() if devices["gpus"] and own[rank] < 2]:
            yield Remark(WARN, f"no core is left for the loaders of {self._where(lone)}", more)
        asked = os.environ.get("OMP_NUM_THREADS", "")
        key, threads = "threads", self._plan.settings.threads
        if threads is None and asked.isdecimal():
            key, threads = "OMP_NUM_THREADS", int(asked)
        if own and threads and threads > min(own.values()):
            detail = f"{key} is {threads}, but a rank has only {min(own.values())} core(s)"
            yield Remark(WARN, detail, f"lower {key}, or leave it unset")
        if len(self._panel.links) == self._panel.size and len({len(ranks) for ranks in nodes.values()}) > 1:
            detail = f"nodes have {_span(map(len, nodes.values()))} ranks"
            yield Remark(WARN, detail, "spread them evenly, with srun --ntasks-per-node=N or mpiexec -ppn N")
        if own:
            yield Remark(OK, f"{_span(map(len, nodes.values()))} rank(s) a node, {_span(own.values())} core(s) each")

    def mpi(self) -> Remarks:
        answers, launcher, size = self._found.mpi, self._place.launcher, self._panel.size
        needed = self._plan.settings.backend == "mpi"
        status, aside = (FAIL, "") if needed else (WARN, "; only backend=mpi needs this")
        remedy = "use the mpiexec of the library that mpi4py loads, or give srun its --mpi= option (`srun --mpi=list`)"
        if not answers:
            if needed and size > 1 and launcher not in MPI_LAUNCHERS:
                yield Remark(FAIL, f"backend=mpi, but {launcher} starts no MPI world", "use mpiexec or srun")
            yield Remark(SKIP, "MPI needs every rank" if needed else "not tried; backend=mpi would insist on it")
            return
        install = "install 'mlhpc[mpi]' and load the site's MPI"
        yield from self._errors(answers, "MPI does not start", f"{install}; {remedy}{aside}", status)
        worlds = good(answers)
        if size == 1:
            for world in worlds.values():
                programs, library = (bool(re.search("Open ?(MPI|RTE)", world[key])) for key in ("said", "library"))
                if world["said"] and programs != library:
                    detail = f"mpi4py loads {world['library']}, but {world['mpiexec']} belongs to another MPI"
                    yield Remark(status, detail, remedy + aside)
                yield Remark(OK, f"mpi4py loads {world['library']}; start the doctor under the launcher to try them")
        elif odd := [rank for rank, world in worlds.items() if (world["rank"], world["size"]) != (rank, size)]:
            world = worlds[odd[0]]
            seen = f"{world['library']} sees rank {world['rank']} of {world['size']}"
            detail = f"{launcher} made rank {odd[0]} of {size}, but {seen}"
            yield Remark(status, detail, remedy + aside)
        elif worlds:
            yield Remark(OK, f"{worlds[min(worlds)]['library']} sees the launcher's {size} ranks")

    def skew(self) -> float:
        offsets = [offset for offset, _ in self._found.clocks.values()]
        return max(offsets) - min(offsets) if offsets else 0.0

    def clocks(self) -> Remarks:
        clocks = self._found.clocks
        if len(clocks) < 2:
            yield Remark(SKIP, "one node")
            return
        detail = f"the clocks are within {1000 * self.skew():.3g} ms of each other"
        yield Remark(OK, f"{detail}, measured to {1000 * max(doubt for _, doubt in clocks.values()):.2g} ms")
        # Only what the round trips cannot explain counts. Of two nodes, the leader's is taken to be right.
        ordered = sorted(clocks.values())
        middle, slack = min(ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1], key=lambda clock: abs(clock[0]))
        for status, limit in ((FAIL, _SKEW_FAIL), (WARN, _SKEW_WARN)):
            off = {
                node: own - middle for node, (own, doubt) in clocks.items() if abs(own - middle) > limit + doubt + slack
            }
            if off:
                detail = f"the clock is off on {few(f'{node} by {seconds:+.3g} s' for node, seconds in off.items())}"
                remedy = "a throughput score compares the nodes' times; have the site mend chrony or NTP there"
                yield Remark(status, detail, remedy, list(off))
                return

    def _room(self, answers: Answers, least: int, remedy: str) -> Remarks:
        if tight := {rank: answer for rank, answer in good(answers).items() if answer["free"] < least}:
            worst = min(tight.values(), key=lambda answer: answer["free"])
            detail = f"{worst['path']} has only {in_units(worst['free'])} free on {few(self._nodes(tight))}"
            yield Remark(WARN, detail, remedy)

    def shared_folders(self) -> Remarks:
        folders, folder, data = self._found.folders, self._plan.folder, self._plan.settings.data.dir
        remedy = "choose an out that every node may write to, or have the site mend the mount"
        yield from self._errors(folders["out"], f"cannot write to {folder}", remedy)
        yield from self._room(folders["out"], _ROOM, "make room for logs and checkpoints, or choose another out")
        remedy = "check data.dir, and that its file system is mounted on every node"
        yield from self._errors(folders.get("data", {}), f"cannot read {data}", remedy)
        for answer in list(good(folders["out"]).values())[:1]:
            detail = f"{folder} ({answer['kind']}, {in_units(answer['free'])} free) is writable"
            yield Remark(OK, detail + (f", and {data} readable" if data else "") + ", on every node that came")

    def scratch_folders(self) -> Remarks:
        folders, stage = self._found.folders, self._plan.settings.data.stage_dir
        key, scratch, memory = "data.stage_dir" if stage else "TMPDIR", folders["scratch"], folders.get("memory", {})
        remedy = f"set {key} to a folder on each node's own disk"
        yield from self._errors(scratch, f"cannot write to {stage or 'the temporary folder'}", remedy)
        yield from self._room(scratch, _ROOM, f"make room there{' (`mlhpc data stage --clean`)' * bool(stage)}")
        if remote := [
            rank for rank, answer in good(scratch).items() if _NETWORK_FILE_SYSTEMS.fullmatch(answer["kind"])
        ]:
            answer = scratch[remote[0]]
            yield Remark(WARN, f"{answer['path']} is on {answer['kind']} on {few(self._nodes(remote))}", remedy)
        remedy = "loaders pass their batches through it; enlarge it (docker --shm-size), or set data.workers=0"
        yield from self._errors(memory, "cannot write to /dev/shm", remedy, WARN)
        yield from self._room(memory, _ROOM, remedy)
        if answers := [answer for kind in (scratch, memory) for answer in good(kind).values()]:
            least = {answer["path"]: answer["free"] for answer in sorted(answers, key=lambda answer: -answer["free"])}
            yield Remark(OK, few(f"{path} has {in_units(free)} free" for path, free in least.items()))

    def compute(self) -> Remarks:
        found, results = self._found, good(self._found.compute)
        yield from self._errors(found.compute, "the test failed", _LEAVE_OUT)
        if wrong := [rank for rank, result in results.items() if not result["correct"]]:
            remedy = f"its hardware or its maths library is faulty; {_LEAVE_OUT}"
            yield Remark(FAIL, f"wrong results from {self._where(wrong)}", remedy, self._nodes(wrong))
        sure = [rank for rank, (_, certain) in found.slow.items() if certain]
        unsure = [rank for rank in found.slow if rank not in sure]
        for status, ranks, remedy in (
            (FAIL, sure, f"look there for stray processes, a low clock or overheating, or {_LEAVE_OUT}"),
            (WARN, unsure, "other work may be the cause; try again on nodes of your own"),
        ):
            if ranks:
                pace = _span((found.slow[rank][0] for rank in ranks), ".0%")
                detail = f"{self._where(sorted(ranks))} reached {pace} of the usual rate, at best, in every test"
                yield Remark(status, detail, remedy, self._nodes(ranks))
        if results:
            unit = "GPU" if any(devices["gpus"] for devices in self._devices.values()) else "thread"
            rates = _span((result["flops"] / 1e9 for result in results.values()), ",.0f")
            yield Remark(OK, f"right results, at {rates} GFLOP/s a {unit}")

    def all_reduce(self) -> Remarks:
        links, whole = self._found.links, self._found.all_reduce
        weak = weak_links(links)
        if slow := [node for node in weak if "error" not in links[node]]:
            usual = statistics.median_high(link.get("bytes_per_second", 0) for link in links.values())
            rates = few(f"{node} reaches {in_units(links[node]['bytes_per_second'])}/s" for node in slow)
            detail = f"with any partner {rates}, and other pairs of nodes {in_units(usual)}/s"
            yield Remark(FAIL, detail, f"its cable, card or switch port is at fault; {_LEAVE_OUT}", slow)
        remedy = "name the fabric's interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME; NCCL_DEBUG=INFO tells more"
        if broken := [node for node in weak if "error" in links[node]]:
            detail = f"it fails on {few(broken)} with any partner: {links[broken[0]]['error']}"
            yield Remark(FAIL, detail, f"{remedy}; or {_LEAVE_OUT}", broken)
        if "error" in whole:
            yield Remark(FAIL, f"it fails among {whole['ranks']} ranks: {whole['error']}", remedy)
        elif whole:
            rate, size = in_units(whole["bytes_per_second"]), in_units(whole["bytes"])
            yield Remark(OK, f"{whole['backend']} sums {size} over {whole['ranks']} ranks at {rate}/s")
        else:
            yield Remark(SKIP, "it needs two sound ranks or more")


def conclude(plan: Plan, place: Placement, panel: Panel, found: Findings) -> Message:
    """The doctor's report."""
    judge, checks, exclude = _Judge(plan, place, panel, found), [], set[str]()
    for check in (
        *(judge.ranks, judge.versions, judge.devices, judge.binding, judge.mpi, judge.clocks),
        *(judge.shared_folders, judge.scratch_folders, judge.compute, judge.all_reduce),
    ):
        remarks = list(check()) or [Remark(SKIP, "no rank could be tested")]
        remarks.sort(key=lambda remark: -_STATUSES.index(remark.status))
        shown = [remark for remark in remarks if remark.remedy] or remarks[:1]
        exclude.update(node for remark in shown if remark.status == FAIL for node in remark.exclude)
        detail = "; ".join(dict.fromkeys(remark.detail for remark in shown))
        remedy = "; ".join(dict.fromkeys(remark.remedy for remark in shown)) or None
        checks.append({"name": check.__name__, "status": shown[0].status, "detail": detail, "remedy": remedy})
    rates = {rank: answer["flops"] for rank, answer in good(found.compute).items()}
    return {
        "format": FORMAT,
        "ok": all(check["status"] != FAIL for check in checks),
        "exclude": sorted(exclude),
        "clock_skew_seconds": judge.skew(),
        "all_reduce_bytes_per_second": found.all_reduce.get("bytes_per_second"),
        "launcher": place.launcher,
        "ranks": panel.size,
        "checks": checks,
        "nodes": [
            {
                "name": node,
                "ranks": ranks,
                "flops": min((rates[rank] for rank in ranks if rank in rates), default=None),
                "link_bytes_per_second": found.links.get(node, {}).get("bytes_per_second"),
                "clock_offset_seconds": found.clocks[node][0] if node in found.clocks else None,
            }
            for node, ranks in panel.by_node(sorted(panel.nodes)).items()
        ],
    }
