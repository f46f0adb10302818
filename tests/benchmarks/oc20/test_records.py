import io
import os
import pickle
import tracemalloc
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.benchmarks.oc20 import records, synthetic
from mlhpc.benchmarks.oc20.data import to_sample

FIELDS = synthetic.frame(np.random.RandomState(0), 3)
RECORD = records.write_graph(FIELDS)


def test_torch_itself_reads_what_we_write_and_we_read_its_views():
    class WithoutGeometric(pickle.Unpickler):
        def find_class(self, module, name):
            return types.SimpleNamespace if module == "torch_geometric.data.data" else super().find_class(module, name)

    theirs = vars(WithoutGeometric(io.BytesIO(RECORD)).load())
    np.testing.assert_equal({name: np.asarray(theirs[name]) for name in FIELDS}, FIELDS)
    np.testing.assert_equal(records.read_graph(RECORD), FIELDS)
    view = torch.arange(24.0).view(4, 6).T[1:, ::2]
    for protocol in range(2, 6):
        np.testing.assert_equal(records.unpickle(pickle.dumps([view, np.float64(2.5)], protocol)), [view.numpy(), 2.5])


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_a_record_that_calls_a_function_is_refused_without_running_it(tmp_path):
    outer = pickle.dumps(Call(os.mkdir, (str(tmp_path / "ran"),)))
    nested = pickle.dumps(Call(torch.storage._load_from_bytes, (outer,)))
    for record, said in ((outer, "asks to run code"), (nested, "something other than numbers")):
        with pytest.raises(records.BadRecord, match=said):
            records.read_graph(record)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "record",
    [
        b"\x80\x03Nr\xff\xff\xff\x7f.",  # a memo index
        b"\x80\x05\x96" + (2**33).to_bytes(8, "little"),
        b"\x80\x04\x8e" + (2**33).to_bytes(8, "little"),
        records.write_graph({}).replace(
            b"ub.", b"X\x01\x00\x00\x00p" + pickle.dumps(torch.zeros(1).expand(2**33), 3)[2:-1] + b"ub."
        ),
        b"\x80\x03cnumpy\ndtype\nN}X\x05\x00\x00\x00stateK\x01s\x86b.",  # sets an attribute of an admitted class
    ],
    ids=["memo", "bytearray", "bytes", "expanded tensor", "class attribute"],
)
def test_a_record_cannot_spend_memory_or_alter_the_reader(record):
    tracemalloc.start()
    with pytest.raises(records.BadRecord):
        records.read_graph(record)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 and records._Holder.state is None


@given(st.lists(st.tuples(st.integers(0, len(RECORD) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_record_is_refused_or_safe_to_index_with(changes):
    record = bytearray(RECORD)
    for at, value in changes:
        record[at] = value
    try:
        sample = to_sample(records.read_graph(record))
    except ValueError:
        return
    assert np.isfinite(sample["pos"][sample["edge_index"]]).all()
