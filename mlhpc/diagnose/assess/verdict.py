"""The assessment as a document: five scores, where the time goes, and the causes."""

import textwrap
from pathlib import Path
from typing import Any

from mlhpc.diagnose.assess import tree
from mlhpc.diagnose.assess.figures import Figures, derive
from mlhpc.diagnose.assess.measurements import Measurements
from mlhpc.formats import versions
from mlhpc.utils.text import counted

FILE = "assessment.json"
Document = dict[str, Any]
_Score = tuple[float | None, str]  # with what it rests on, or why there is none
_WIDTH = 116


def colour(score: float) -> str:
    return "green" if score >= 0.8 else "yellow" if score >= 0.6 else "red"


def _arithmetic(found: Measurements, figures: Figures, of_gpu: bool) -> _Score:
    if found.on_gpu != of_gpu:
        return None, f"the run computes on {'GPUs' if found.on_gpu else 'CPUs'}"
    if not found.operations:
        return None, "the model has no product or convolution that torch can count"
    if of_gpu:
        text = "{gflops:,.0f} GFLOP/s, against {peak_gflops:,.0f} measured in dense {precision} products"
    else:
        text = (
            "{gflops:,.1f} GFLOP/s on one core, against a scalar peak of {peak_gflops:.1f}; "
            "that is {of_dense:.0%} of the {dense_gflops:,.0f} that dense {precision} products reach"
        )
    return figures["of_peak"], text.format_map(figures)


def _intra_node(found: Measurements, figures: Figures) -> _Score:
    units, on_gpu = figures["ranks_per_node"] * figures["width"], found.on_gpu
    if units == 1:
        return None, f"the run has one {'GPU' if on_gpu else 'core'} on a node"
    score = figures["core_efficiency"] * figures["within_node_efficiency"]
    what = f"{units} GPUs" if on_gpu else f"{units} threads in {counted(figures['ranks_per_node'], 'rank')}"
    unused = "" if on_gpu or figures["threads"] == figures["width"] else f"; the settings use {figures['threads']}"
    return score, f"{what} are {score * units:.2f} times as fast as one {'GPU' if on_gpu else 'thread'}{unused}"


def _inter_node(found: Measurements, figures: Figures) -> _Score:
    if figures["nodes"] == 1:
        sites = "site=slurm or site=mpi, and " if found.site == "local" else ""
        return None, f"the run is on one node; give {sites}launch.nodes_per_run=2 or more"
    score, balance = figures["between_nodes_efficiency"], figures["balance_between_nodes"]
    return score, (
        f"{figures['nodes']} nodes are {score * figures['nodes']:.2f} times as fast as one: "
        f"load balance {balance:.2f} x communication {score / balance:.2f}"
    )


def _io(found: Measurements, figures: Figures) -> _Score:
    staging = "" if found.staging is None else f", and {figures['staging_share']:.0%} on staging"
    score = 1 - figures["wait_share"] - figures["staging_share"]
    return score, f"{figures['wait_share']:.0%} of the time goes on waiting for batches{staging}"


def _topic(title: str, score: float | None, text: str) -> Document:
    if score is None:
        return {"title": title, "score": None, "colour": None, "summary": f"not measured: {text}"}
    score = round(min(max(score, 0.0), 1.0), 3)
    return {"title": title, "score": score, "colour": colour(score), "summary": text}


def _notes(found: Measurements) -> list[str]:
    notes = []
    if found.data is None:
        notes.append("The data is generated. Give data.dir, and the preset of the real run, to assess that run.")
    if found.cached_because:
        notes.append(f"The data may have come from memory ({found.cached_because}), which flatters I/O.")
    if found.counted == "executed":
        notes.append("The model does not run on torch's meta device, so its operations were counted as it executed.")
    return notes


def assess(found: Measurements, out: Path) -> Document:
    figures = derive(found)
    topics = {
        "core": _topic("Core", *_arithmetic(found, figures, of_gpu=False)),
        "intra_node": _topic("Intra-node", *_intra_node(found, figures)),
        "inter_node": _topic("Inter-node", *_inter_node(found, figures)),
        "io": _topic("I/O", *_io(found, figures)),
        "gpu": _topic("GPU", *_arithmetic(found, figures, of_gpu=True)),
    }
    # Even a single core can be crowded, or taken by other work.
    causes = tree.causes(figures, {"intra_node", *(key for key, topic in topics.items() if topic["score"] is not None)})
    settings = ("site", "device", "processor", "precision", "backend", "batch_size", "accumulation", "data")
    run = {"ranks": len(found.ranks), **{name: figures[name] for name in ("nodes", "threads", "workers")}}
    run |= {name: getattr(found, name) for name in settings}
    time = {name: figures[f"{name}_share"] for name in ("compute", "imbalance", "communication")}
    time["io"] = figures["wait_share"] + figures["staging_share"]
    scaling = {name: figures[name] for name in ("load_balance", "communication_efficiency", "computation_scaling")}
    scaling["parallel_efficiency"] = scaling["load_balance"] * scaling["communication_efficiency"]
    scaling["global_efficiency"] = scaling["parallel_efficiency"] * scaling["computation_scaling"]
    return {
        "format": versions.ASSESSMENT.version,
        "benchmark": found.benchmark,
        "out": str(out),
        "run": {**run, "samples_per_second": float(f"{figures['samples_per_second']:.4g}")},
        "topics": topics,
        "time": {name: round(share, 3) for name, share in time.items()},
        "scaling": {name: round(value, 3) for name, value in scaling.items()} if found.network else None,
        "operations": {"per_sample": found.operations, "counted": found.counted},
        "worst": causes[0]["topic"] if causes else None,
        "causes": causes,
        "notes": _notes(found),
    }


def _wrapped(text: str, lead: str = "") -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
        break_long_words=False,
    )


def as_text(document: Document) -> str:
    run, topics = document["run"], document["topics"]
    lines = [
        f"{document['benchmark']}: {counted(run['ranks'], 'rank')} of {counted(run['threads'], 'thread')} on "
        f"{counted(run['nodes'], 'node')}, {run['processor']} in {run['precision']}, "
        f"{run['samples_per_second']:,g} samples/s",
        "",
    ]
    for topic in topics.values():
        score = "-" if topic["score"] is None else f"{topic['score']:.2f} {topic['colour']}"
        lines.append(_wrapped(topic["summary"], f"{topic['title']:<12}{score:<13}"))
    shares = "computing {compute:.0%}, I/O {io:.0%}, imbalance {imbalance:.0%}, communication {communication:.0%}"
    lines += ["", f"Time: {shares.format_map(document['time'])}"]
    if document["scaling"]:
        factors = "load balance {load_balance:.2f} x communication {communication_efficiency:.2f} x computation "
        lines.append(
            f"Scaling: {factors}{{computation_scaling:.2f}} = {{global_efficiency:.2f}}".format_map(document["scaling"])
        )
    lines += [f"Operations: {document['operations']['per_sample'] / 1e9:,.4g} GFLOP a sample", ""]
    if not any(cause["fault"] for cause in document["causes"]):
        lines += ["No fault was found. What could be tuned:" if document["causes"] else "No fault was found.", ""]
    for number, cause in enumerate(document["causes"], 1):
        about = f"{topics[cause['topic']]['title']}; about {cause['cost']:.0%} of the time"
        lines += [f"{number}. {cause['title']} ({about})", _wrapped(cause["evidence"], "   ")]
        lines += [_wrapped(cause["remedy"], "   Next: "), ""]
    return "\n".join([*lines, *map(_wrapped, document["notes"]), f"Written to {Path(document['out'], FILE)}"])
