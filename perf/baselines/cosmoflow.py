"""CosmoFlow in Keras, fed by `tf.data`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import layers

FEATURES = {"x": tf.io.FixedLenFeature([], tf.string), "y": tf.io.FixedLenFeature([4], tf.float32)}


def use_threads(threads: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(threads)


def dataset(paths: Sequence[Path], shape: Sequence[int], batch: int = 1) -> Any:
    def parse(record: Any) -> tuple[Any, Any]:
        example = tf.io.parse_single_example(record, FEATURES)
        counts = tf.cast(tf.reshape(tf.io.decode_raw(example["x"], tf.int16), shape), tf.float32)
        return tf.math.log(counts + 1), example["y"]

    return tf.data.TFRecordDataset(list(map(str, paths)), "GZIP").map(parse).batch(batch)


def network(shape: Sequence[int], l2: float = 0.0, dropout: float = 0.5, rate: float = 0.001) -> Any:
    model = keras.Sequential([keras.Input(shape)])
    for block in range(5):
        for layer in (layers.Conv3D(32 * 2**block, 3, padding="same"), layers.LeakyReLU(0.3), layers.MaxPool3D(2)):
            model.add(layer)
    model.add(layers.Flatten())
    for width in (128, 64):
        penalty = keras.regularizers.L2(l2)
        for layer in (layers.Dense(width, kernel_regularizer=penalty), layers.LeakyReLU(0.3), layers.Dropout(dropout)):
            model.add(layer)
    model.add(layers.Dense(4, "tanh"))
    model.add(layers.Rescaling(1.2))
    model.compile(keras.optimizers.SGD(rate, momentum=0.9), "mse")
    return model
