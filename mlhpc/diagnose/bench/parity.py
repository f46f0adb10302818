"""Whether a trial computes what plain float32 does, by its losses from the same weights and batches."""

from mlhpc.diagnose.bench.task import Answer

# Relative differences. The first holds for the initial weights. Updates spread the rounding, so the second is wider.
_FULL_PRECISION, _REDUCED_PRECISION = (2e-4, 1e-2), (2e-2, 5e-2)
# Large updates spread it more, so this share of the way that the plain loss has come is allowed on top.
_FULL_SHARE, _REDUCED_SHARE = 0.05, 0.25
# Untrained batch norm can give a validation loss so many times the training loss, which overflows float16.
_BLOWN_UP = 100


def _difference(what: str, own: float, plain: float, tolerance: float) -> str | None:
    if abs(own - plain) <= tolerance * abs(plain) + 1e-7:
        return None
    return (
        f"its losses do not agree with plain float32's: the {what} is {own:.6g} against {plain:.6g}, "
        f"and may differ by {tolerance:.2%}"
    )


def disagreement(trial: Answer, plain: Answer) -> str | None:
    """Say how a trial's losses differ from the plain ones by more than rounding can explain, if they do."""
    settings = trial.size["settings"]
    is_full = settings["precision"] == "fp32" and not settings["gpu.tf32"]
    at_first, later = _FULL_PRECISION if is_full else _REDUCED_PRECISION
    share, moved = _FULL_SHARE if is_full else _REDUCED_SHARE, 0.0
    not_finite = "its losses do not agree with plain float32's: they are not finite"
    if not trial.losses:
        return not_finite
    # After an update that float16 has skipped, the weights are no longer the same, and so the list ends there.
    for index, (own, expected) in enumerate(zip(trial.losses, plain.losses, strict=False)):
        tolerance = at_first
        if index > 0:
            moved += abs(expected - plain.losses[index - 1])
            tolerance = later + share * moved / max(abs(expected), 1e-7)
        if fault := _difference(f"loss of update {index + 1}", own, expected, tolerance):
            return fault
    if plain.validation_loss is None:
        return None
    if settings["precision"] == "fp16" and abs(plain.validation_loss) > _BLOWN_UP * abs(trial.losses[0]):
        return None
    if trial.validation_loss is None:
        return not_finite
    return _difference("validation loss", trial.validation_loss, plain.validation_loss, at_first)
