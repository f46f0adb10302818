"""Logs, launches and trees for the tests, written by the suite's own MLLOG writer."""

import io
import json

from mlhpc.formats.mllog import RunLog
from mlhpc.submission.system import FIELDS

ORIGIN_MS = 1_700_000_000_000
_SCHEDULE = {
    "opt_base_learning_rate": 0.004,
    "opt_learning_rate_warmup_factor": 1,
    "opt_learning_rate_decay_factor": 0.1,
}
# Benchmark: quality key, a value on target, one short of it, epochs that pass the convergence test, settings.
BENCHMARKS = {
    "deepcam": ("eval_accuracy", 0.83, 0.7, 7, {
        "global_batch_size": 128, "train_samples": 121266, "eval_samples": 15158, "batchnorm_group_size": 1,
        "gradient_accumulation_frequency": 1, "opt_name": "AdamW", "opt_lr": 0.001, "opt_betas": [0.9, 0.999],
        "opt_eps": 1e-6, "scheduler_type": "cosine_annealing", "scheduler_t_max": 9000, "scheduler_eta_min": 0,
        "scheduler_lr_warmup_steps": 0, "scheduler_lr_warmup_factor": 1,
    }),
    "cosmoflow": ("eval_error", 0.12, 0.2, 8, {
        "global_batch_size": 32, "train_samples": 524288, "eval_samples": 65536, "opt_name": "SGD", **_SCHEDULE,
        "opt_learning_rate_warmup_epochs": 4, "opt_learning_rate_decay_boundary_epochs": [32, 64],
    }),
    "oc20": ("eval_error", 0.035, 0.05, 20, {
        "global_batch_size": 256, "train_samples": 2000000, "eval_samples": 999866, "opt_name": "AdamW", **_SCHEDULE,
        "opt_learning_rate_warmup_steps": 100, "opt_learning_rate_decay_boundary_steps": [1000],
    }),
}  # fmt: skip


def run_record(reasons):
    """As the first release wrote it, with sentences and no codes."""
    return {"format": 1, "version": "0.1.0", "official": not reasons, "reasons": list(reasons)}


def log_text(
    benchmark="deepcam", start=0, minutes=10, epochs=None, quality=None, status="success", reasons=(), init=1, **header
):
    """One run from minute `start`. `header` replaces records, and None leaves one out."""
    key, good, poor, usual_epochs, settings = BENCHMARKS[benchmark]
    epochs, stream = epochs or usual_epochs, io.StringIO()
    log, began, length = RunLog(stream), ORIGIN_MS + round(start * 60_000), round(minutes * 60_000)
    records = {
        "submission_benchmark": benchmark,
        "submission_org": "ACME",
        "submission_division": "closed",
        "submission_status": "onprem",
        "submission_platform": "Anvil",
        "seed": 1,
        "number_of_ranks": 8,
        "number_of_nodes": 2,
        "accelerators_per_node": 4,
        "cache_clear": True,
        **settings,
        **header,
    }
    log.start("init_start", time_ms=began - init * 60_000)
    for name, value in records.items():
        if value is not None:
            log.event(name, value, time_ms=began - 1000)
    log.event("mlhpc_run", run_record(reasons))
    log.end("init_stop", time_ms=began - (init - 1) * 60_000)
    log.start("run_start", time_ms=began)
    for epoch in range(1, epochs + 1):
        log.start("epoch_start", time_ms=began + length * (epoch - 1) // epochs, epoch_num=epoch)
        end = {"time_ms": began + length * epoch // epochs, "epoch_num": epoch}
        log.start("eval_start", **end)
        log.event(key, (quality or good) if epoch == epochs else poor, **end)
        log.end("eval_stop", **end)
        log.end("epoch_stop", **end)
    if status is not None:
        log.end("run_stop", time_ms=began + length, status=status)
    return stream.getvalue()


def write_log(path, **run):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(log_text(**run))
    return path


def write_runs(folder, runs=5, **shared):
    """`runs` is a count, or what sets each run apart. Run i has seed i + 1 and takes 10 + i minutes."""
    for index, own in enumerate([{}] * runs if isinstance(runs, int) else runs):
        write_log(folder / f"result_{index}.txt", **{"seed": index + 1, "minutes": 10 + index, **shared, **own})
    return folder


def system(nodes=2, **fields):
    sizes = {"number_of_nodes": str(nodes), "accelerators_per_node": "4", "host_processors_per_node": "2"}
    entry = {"submitter": "ACME", "division": "closed", "status": "onprem", "system_name": "Anvil"}
    return {**dict.fromkeys(FIELDS, "some"), **entry, **sizes, **fields}


def write_launch(folder, metric, runs=5, described=None, **shared):
    write_runs(folder, runs, **shared)
    count = runs if isinstance(runs, int) else len(runs)
    plan = {
        "format": 1,
        "metric": metric,
        "rules": "3.0.0",
        "system": described or system(2 if metric == "tts" else 16),
        "instances": [{"index": i, "seed": i + 1, "status": "success", "reason": None} for i in range(count)],
    }
    (folder / "launch.json").write_text(json.dumps(plan))
    return folder


def write_tree(root, place="strong", runs=5, name="anvil", described=None, **shared):
    """Add a DeepCAM result to a submission tree, and return its folder."""
    (root / "systems").mkdir(parents=True, exist_ok=True)
    (root / "systems" / f"{name}.json").write_text(json.dumps(described or system(2 if place == "strong" else 16)))
    return write_runs(root / "results" / name / place / "deepcam", runs, **shared)


def snapshot(root):
    return {path.relative_to(root): path.read_bytes() if path.is_file() else None for path in root.rglob("*")}


def found(result, code):
    return [finding for finding in result.findings if finding.code == code]


def errors(result):
    return result.document()["errors"]
