"""Datasets as `tf.data` pipelines."""

from shardkit.errors import import_extra

import_extra("tensorflow", "tensorflow", "shardkit.tensorflow")

from shardkit.tensorflow.pipeline import dataset  # noqa: E402

__all__ = ["dataset"]
