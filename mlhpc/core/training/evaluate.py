"""Validating given weights, without training."""

import contextlib
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.distributed.world import join
from mlhpc.core.training import checkpoint, eligibility
from mlhpc.core.training.setup import build, find_data, settle
from mlhpc.core.training.validation import validate
from mlhpc.errors import RunError
from mlhpc.formats import reasons
from mlhpc.utils.progress import Progress


def evaluate(description: Description, asked: Settings) -> dict[str, Any]:
    """Run one rank of an evaluation, and return the figures."""
    weights = asked.weights
    assert weights is not None  # as `loader.load_for_evaluation` ensures
    with join(asked) as world, contextlib.ExitStack() as cleanup:

        def make_scratch() -> Path:
            if asked.data.given:
                return Path()
            # Other nodes see the working directory, but not this node's temporary files.
            scratch = Path(tempfile.mkdtemp(prefix="mlhpc-", dir=None if world.node_count == 1 else Path.cwd()))
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            return scratch / "data"

        settings, batching = settle(description, asked, world)
        for warning in world.from_root(lambda: checkpoint.review_settings(weights, description, settings, strict=True)):
            Progress(world.is_root).say(f"warning: {warning}")
        data = world.from_root(lambda: find_data(description, settings, None, make_scratch(), world))
        setup = build(description, settings, batching, data, world)
        pipeline = cleanup.enter_context(contextlib.closing(Pipeline(data, setup.benchmark, world)))
        quality = validate(setup.benchmark, setup.model, pipeline.validation(), world)
        assert quality is not None
        if not math.isfinite(quality.loss):
            raise world.agreed(RunError("the validation loss is not finite; the weights or the data hold such values"))
    deviations = eligibility.data_deviations(description, data) + eligibility.model_deviations(settings)
    return {
        "benchmark": description.name,
        "eval_loss": quality.loss,
        "eval_metric": quality.metric,
        "further_metrics": quality.further,
        "eval_samples": data.validation.count,
        "target": setup.target.value,
        "target_met": setup.target.met_by(quality.metric),
        "unofficial_because": reasons.texts(deviations),
        "deviations": reasons.documents(deviations),
        "official": not deviations,
    }
