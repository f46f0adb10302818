import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.benchmarks.cosmoflow import tfrecord
from mlhpc.benchmarks.cosmoflow.tfrecord import BadTfRecord, _checksum, _field

COUNTS, TARGETS = np.arange(32, dtype=np.int16) * 1000, np.array([0.5, -1, 0, 1], np.float32)
PLAIN = tfrecord.encode(COUNTS, TARGETS, compressed=False)


def read(content):
    return tfrecord.parse(tfrecord.unframe(memoryview(content)))


@given(st.lists(st.integers(0, 32767), min_size=1, max_size=300), st.booleans())
def test_what_is_written_is_read(counts, compressed):
    np.testing.assert_equal(read(tfrecord.encode(np.array(counts), TARGETS, compressed)), (np.array(counts), TARGETS))


def test_any_order_of_keys_unpacked_floats_other_features_and_several_gzip_members():
    unpacked = b"".join(b"\x0d" + struct.pack("<f", value) for value in TARGETS)
    entries = [
        _field(2, _field(2, unpacked)) + _field(1, b"y"),
        _field(1, b"z") + _field(2, _field(3, b"\x08\x96\x01")),
        _field(1, b"x") + _field(2, _field(1, _field(1, COUNTS.tobytes()))),
    ]
    record = tfrecord.frame(_field(1, b"".join(_field(1, entry) for entry in entries)))
    for content in (record, gzip.compress(record), gzip.compress(record[:30]) + gzip.compress(record[30:])):
        np.testing.assert_equal(read(content), (COUNTS, TARGETS))


def test_a_plain_record_whose_length_looks_like_gzip():
    content = tfrecord.frame(bytes(0x088B1F))
    assert content[:3] == b"\x1f\x8b\x08" and len(tfrecord.unframe(memoryview(content))) == 0x088B1F


@pytest.mark.parametrize("content", [PLAIN, gzip.compress(PLAIN, mtime=0)], ids=["plain", "gzip"])
def test_no_cut_and_no_flipped_bit_gives_other_numbers(content):
    for length in range(len(content)):
        with pytest.raises(BadTfRecord):
            read(content[:length])
    for bit in range(8 * len(content)):
        changed = bytearray(content)
        changed[bit // 8] ^= 1 << bit % 8
        try:
            found = read(changed)
        except BadTfRecord:
            continue
        np.testing.assert_equal(found, (COUNTS, TARGETS))  # gzip's time stamp, say


@given(st.binary(max_size=40), st.integers(0, len(PLAIN)))
def test_any_payload_is_parsed_or_refused(noise, at):
    payload = PLAIN[12:-4]
    try:
        counts, targets = read(tfrecord.frame(payload[:at] + noise + payload[at + len(noise) :]))
    except BadTfRecord:
        return
    assert counts.nbytes + targets.nbytes < len(payload) + len(noise)


def test_a_huge_length_or_a_gzip_bomb_is_refused_before_memory_is_spent():
    length = struct.pack("<Q", 2**40)
    bomb = gzip.compress(PLAIN + bytes(2**26), 1)
    cases = [
        (length + _checksum(length), "above the limit"),
        (gzip.compress(length + _checksum(length)), "above the limit"),
    ]
    tracemalloc.start()
    for content, said in [*cases, (bomb, "goes on after its first record")]:
        with pytest.raises(BadTfRecord, match=said):
            read(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22
