"""What a user may choose about a conversion."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conversion:
    to: str | None = None  # "official" or "packed"; by default the format after the source's
    file_bytes: int = 2**32  # of a packed file, roughly
    stripes: int = 8  # of a packed file on Lustre
    side: int = 128  # of the cubes that a CosmoFlow universe is cut into
    gzip: bool = True  # for those cubes
    validation_share: float = 1 / 9  # of the universes, where the source has no splits
