"""Whether a trial computes what plain float32 does, by its losses from the same weights and batches."""

from mlhpc.diagnose.bench.task import Answer

# Relative differences. The first holds for the initial weights. Updates spread the rounding, so the second is wider.
_FULL_PRECISION, _REDUCED_PRECISION = (2e-4, 1e-2), (2e-2, 5e-2)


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
    if not trial.losses or (trial.validation_loss is None and plain.validation_loss is not None):
        return "its losses do not agree with plain float32's: they are not finite"
    # After an update that float16 has skipped, the weights are no longer the same, and so the list ends there.
    for number, (own, expected) in enumerate(zip(trial.losses, plain.losses, strict=False), 1):
        if fault := _difference(f"loss of update {number}", own, expected, at_first if number == 1 else later):
            return fault
    if trial.validation_loss is None or plain.validation_loss is None:
        return None
    return _difference("validation loss", trial.validation_loss, plain.validation_loss, at_first)
