"""Finding cores, and choosing a precision."""

from mlhpc.cluster import cpus
from mlhpc.core.distributed import device


def test_cores_are_shared_among_the_ranks_that_may_use_them():
    free, bound = 0xFF, 0xF00
    assert cpus.share(free, [free, free, bound], None) == 4
    assert cpus.share(bound, [free, free, bound], None) == 4
    assert cpus.share(free, [free], 2.5) == 2
    assert cpus.share(free, [free] * 16, None) == 1


def test_bfloat16_is_chosen_only_where_the_processor_has_it():
    assert [device.cpu_precision(flags) for flags in ("avx2 avx512f", "avx512_bf16", "amx_bf16")] == [
        "fp32",
        "bf16",
        "bf16",
    ]
