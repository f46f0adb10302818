"""A source whose batches show which samples they hold."""

import multiprocessing
from pathlib import Path

import numpy as np

from mlhpc.core.data.source import Source


class Numbers(Source):
    """Every word of a sample is its index. It counts its reads, whichever process makes them."""

    def __init__(self, count=40, words=1024, on_read=lambda index: None):
        self.count, self.words, self.on_read = count, words, on_read
        self.spec = {"x": ("int32", (words,)), "index": ("int64", ())}
        self.reads = multiprocessing.RawArray("i", count)

    def read(self, index):
        self.reads[index] += 1
        self.on_read(index)
        return {"x": np.full(self.words, index, np.int32), "index": np.array(index)}

    def path(self, index):
        return Path(f"sample-{index}")

    def files(self):
        return []


def indices_of(batches):
    found = []
    for batch in filter(None, batches):
        assert (batch["x"] == batch["index"][:, None]).all()
        found += batch["index"].tolist()
    return found
