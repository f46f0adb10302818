"""TensorFlow reads the TFRecords that we write, and we read its own: plain and gzipped, in one folder."""

from collections.abc import Sequence

import numpy as np

from mlhpc.benchmarks.cosmoflow.data import SUFFIX, Cubes, write_file
from mlhpc.benchmarks.cosmoflow.synthetic import universe
from perf import harness


def main(argv: Sequence[str]) -> int:
    args = harness.parser(__doc__, benchmarks=False).parse_args(argv)
    import tensorflow as tf

    from perf.baselines.cosmoflow import FEATURES

    counts, targets = universe(np.random.RandomState(0), 128)
    features = {
        "x": tf.train.Feature(bytes_list=tf.train.BytesList(value=[counts.tobytes()])),
        "y": tf.train.Feature(float_list=tf.train.FloatList(value=targets)),
    }
    verdicts = {}
    with harness.scratch() as folder:
        for compression in ("", "GZIP"):
            write_file(folder / "ours", counts, targets, bool(compression))
            (record,) = tf.data.TFRecordDataset(str(folder / "ours"), compression)
            example = tf.io.parse_single_example(record, FEATURES)
            same = example["x"].numpy() == counts.tobytes() and np.array_equal(example["y"], targets)
            verdicts[f"TensorFlow reads ours, {compression or 'plain'}"] = bool(same)
            for keys in ("xy", "yx"):
                # Protobuf merges messages that follow each other, which lets us choose the order of the keys.
                parts = (tf.train.Example(features=tf.train.Features(feature={key: features[key]})) for key in keys)
                with tf.io.TFRecordWriter(
                    str(folder / f"{compression or 'plain'} {keys}{SUFFIX}"), compression
                ) as writer:
                    writer.write(b"".join(part.SerializeToString() for part in parts))
        with tf.io.TFRecordWriter(str(folder / f"GZIP in its own order{SUFFIX}"), "GZIP") as writer:
            writer.write(tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString())
        theirs = Cubes(folder, SUFFIX)
        for index in range(theirs.count):
            sample = theirs.read(index)
            same = np.array_equal(sample["x"], counts) and np.array_equal(sample["y"], targets)
            verdicts[f"we read TensorFlow's, {theirs.path(index).stem}"] = bool(same)
    harness.report({"tensorflow": tf.__version__, "tfrecords": verdicts}, args.json)
    return 0 if all(verdicts.values()) else 1
