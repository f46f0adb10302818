"""Tunes glibc's allocator for tensors."""

import contextlib
import ctypes

_FAST_BINS, _TRIM_THRESHOLD, _MMAP_MAX = 1, -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, which would zero them again at every step.

    Transparent huge pages (`THP_MEM_ALLOC_ENABLE`) make that zeroing cheaper, but are slower than avoiding it.
    """
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)
        libc.mallopt(_FAST_BINS, 0)  # small blocks in these would keep large free ones from merging
