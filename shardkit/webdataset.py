"""Tar datasets as `webdataset` pipelines."""

import io
import json
import os
import random
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shardkit.errors import DamagedError, DataError, UsageError, import_extra, storage_errors
from shardkit.formats.codecs import codec_of, decode_parts, decode_value, untile
from shardkit.formats.containers.tar import is_class_label, is_npy_value, member_stem
from shardkit.formats.schema import Field
from shardkit.loader.delivery import Conversions
from shardkit.loader.options import checked_ranks, even_share, resolve_ranks, torch_process_group
from shardkit.read.dataset import Dataset
from shardkit.read.objects import with_row_shapes
from shardkit.read.sample import Sample
from shardkit.read.stored import ShardRun, StoredDataset, as_dataset, check_shard_size, shard_runs, shuffle_buffer_size

wds = import_extra("webdataset", "webdataset", "shardkit.webdataset")

__all__ = ["dataset"]

_ADVICE = "Run `shardkit verify` on the dataset."


def dataset(
    path: Dataset | str | os.PathLike[str],
    *,
    shuffle: bool = False,
    fields: Iterable[str] | None = None,
    normalize: bool = True,
    rank: int | None = None,
    world_size: int | None = None,
) -> Any:
    """A webdataset pipeline of this rank's and DataLoader worker's samples, as dicts of NumPy values.

    Args:
        path: The path of a dataset of tar shards.
        shuffle: True for a new, unseeded order in each pass, False for storage order.
        fields: Decode only these fields.
        normalize: False leaves a deferred normalisation undone.
        rank, world_size: By default from the process group, else from RANK and WORLD_SIZE.
    """
    data = as_dataset(path)
    if not isinstance(data, StoredDataset):
        raise UsageError("webdataset streams whole shards, so it cannot read a view. Use shardkit.torch.Loader.")
    if data.manifest.container != "tar" or data.manifest.foreign:
        raise UsageError(
            f"{data.path}: these are not tar shards that `shardkit convert` wrote here. "
            "Convert them with --format tar, or use shardkit.torch.Loader."
        )
    if not isinstance(shuffle, bool) or not isinstance(normalize, bool):
        raise UsageError("shuffle and normalize must each be True or False.")
    if rank is not None or world_size is not None:
        checked_ranks(rank, world_size)
    pipeline = wds.FluidWrapper(_Members(data, shuffle, rank, world_size))
    if shuffle:
        size = shuffle_buffer_size(data)
        pipeline = pipeline.shuffle(size, initial=size)
    chosen = data.locator.chosen_fields(fields)
    return pipeline.map(_Decoder(chosen, Conversions(chosen, None if normalize else False)))


@dataclass
class _Members:
    """The first stage: undecoded samples. Readers share records, not shards, so any number of shards feeds them all."""

    data: StoredDataset
    shuffle: bool
    rank: int | None
    world_size: int | None
    group: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group to ask.
        return {**vars(self), "group": torch_process_group() or self.group}

    def __call__(self) -> Iterator[dict[str, Any]]:
        rank, world_size, _ = resolve_ranks(self.rank, self.world_size, torch_process_group() or self.group)
        worker, workers = wds.utils.pytorch_worker_info()[2:]
        runs = shard_runs(self.data, even_share(even_share(range(len(self.data)), rank, world_size), worker, workers))
        if self.shuffle:
            random.Random().shuffle(runs)
        for run in runs:
            yield from self._read(run)

    def _read(self, run: ShardRun) -> Iterator[dict[str, Any]]:
        data, records, path = self.data, np.array(run.records), self.data.shard_path(run.shard)
        check_shard_size(data, run.shard)
        rows, positions = data.index.numbers("row", records).tolist(), data.locator.positions_of(records).tolist()
        # The store opens the file, because webdataset's own opener hands some names to a shell.
        with storage_errors(path, "read"), data.shard_store.open(data.manifest.shards[run.shard].name) as stream:
            stream.seek(int(data.index.numbers("start", records[:1])[0]))
            members = wds.tariterators.tar_file_expander([{"url": path, "stream": stream}])
            samples = wds.tariterators.group_by_keys(members)
            for row, position in zip(rows, positions, strict=True):
                try:
                    sample: dict[str, Any] = next(samples, {})
                except (tarfile.TarError, ValueError) as error:
                    raise DamagedError(f"{path}: the shard is damaged: {error.args[0]}. {_ADVICE}") from error
                if sample.get("__key__") != str(row) or "json" not in sample:  # KEY.json is each sample's last member.
                    raise DamagedError(f"{path}: the shard lacks the sample with the key {row}. {_ADVICE}")
                yield {**sample, "__index__": position}


@dataclass
class _Decoder:
    """Turns a sample's tar members into fields. It goes by their types, not by suffix, so nothing is unpickled."""

    fields: Mapping[str, Field]
    conversions: Conversions

    def __call__(self, members: dict[str, Any]) -> Sample:
        files: defaultdict[str, list[bytes]] = defaultdict(list)
        for name, content in members.items():
            if not name.startswith("__") and name not in ("json", "cls"):
                files["".join(name.partition(".")[:2]) if "." in name else ""].append(content)
        try:
            small = json.loads(members["json"])
            sample = Sample({key: members[key] for key in ("__key__", "__url__", "__index__")}, self.fields)
            sample["__name__"] = small["__name__"]
            for name, field in self.fields.items():
                if is_class_label(field):
                    value = int(members["cls"]) if "cls" in members else None
                elif field.inline and not is_npy_value(field):
                    value = small.get(name)
                else:
                    parts = files.get(member_stem(field).removesuffix("tiles." if field.tile else ""))
                    value = _decoded(field, parts, small.get("__notes__", {}).get(name)) if parts else None
                sample[name] = None if value is None else self._finished(field, value)
        except (ValueError, TypeError, KeyError, EOFError, DataError) as error:
            raise DamagedError(
                f"{members['__url__']}: the sample with the key {members['__key__']} cannot be decoded ({error}). "
                f"{_ADVICE}"
            ) from error
        return sample

    def _finished(self, field: Field, value: Any) -> Any:
        if field.kind == "number":
            return field.numpy_dtype.type(value)
        if field.kind == "array" and not value.size:
            return value.reshape(with_row_shapes(field, np.array([value.shape]), np.array([True]))[0])
        # Only images are converted: these are single samples, and class ids are widened for batches alone.
        if field.is_image and (conversion := self.conversions.of(field, value.dtype, (1, *value.shape))):
            return conversion.normalized(value).astype(conversion.dtype, copy=False)
        return value


def _decoded(field: Field, parts: list[bytes], note: Any) -> Any:
    if field.kind not in ("array", "number"):
        return decode_value(field, parts[0])
    if codec_of(field).is_verbatim:
        array = np.load(io.BytesIO(parts[0]), allow_pickle=False)
        return untile(field, array, note["shape"]) if field.tile else array
    if field.tile:
        parts = [parts[0][start:end] for start, end in pairwise(accumulate(note["tiles"], initial=0))]
    return decode_parts(field, parts, note["shape"])
