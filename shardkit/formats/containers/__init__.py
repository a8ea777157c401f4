"""The shard formats, by the name that `--format` takes."""

from shardkit.formats.container import Container
from shardkit.formats.containers.tar import TAR
from shardkit.formats.containers.tfrecord import TFRECORD

CONTAINERS: dict[str, Container] = {"tar": TAR, "tfrecord": TFRECORD}


def container_of(head: bytes) -> str | None:
    """The name of the format of a file that begins with these 512 bytes."""
    return next((name for name, container in CONTAINERS.items() if container.is_start(head)), None)
