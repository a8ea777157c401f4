"""The shard formats, by the name that `--format` takes."""

from shardkit.formats.container import Container
from shardkit.formats.tar import TAR
from shardkit.formats.tfrecord import TFRECORD

CONTAINERS: dict[str, Container] = {"tar": TAR, "tfrecord": TFRECORD}
