"""One contract for both containers."""

import io
import tarfile

import numpy as np
import pytest

import shardkit
from shardkit.errors import DataError, UsageError
from shardkit.formats.container import Payload, Record, ShardWriter
from shardkit.formats.containers import CONTAINERS, tfrecord
from shardkit.formats.containers.tar import escape, member_header
from shardkit.formats.index.build import IndexBuilder
from shardkit.formats.index.index import entries_at
from shardkit.formats.manifest import ShardInfo
from shardkit.formats.scan.shards import ShardSchema, guess_schema, open_shard
from shardkit.formats.schema import Field
from shardkit.kernels.gather import crc32c
from shardkit.storage import open_store
from tests.formats.samples import FIELDS, assert_same, commit, index_from, name_of, record_of, values_of, write_dataset

pytestmark = pytest.mark.parametrize("container", CONTAINERS)


@pytest.mark.parametrize(("count", "shards"), [(7, 3), (1, 1), (2, 3), (600, 1)])
def test_every_value_reads_back_in_source_order(tmp_path, container, count, shards):
    fields = FIELDS if count < 100 else FIELDS[5:14]
    write_dataset(tmp_path, container, count, shards, fields)
    dataset = shardkit.open(tmp_path)
    assert list(dataset.names) == [name_of(row) for row in range(count)]
    for row in range(0, count, 1 + count // 40):
        assert_same(dict(dataset[row]), {field.name: values_of(row)[field.name] for field in fields})


def test_entries_point_at_the_payloads_and_tile_the_shard(container):
    file, end = io.BytesIO(), 0
    writer = ShardWriter(file, CONTAINERS[container], FIELDS)
    entries = [writer.add(record_of(row)) for row in range(4)]
    writer.finish()
    data = file.getvalue()
    assert (writer.size, writer.checksum) == (len(data), crc32c(data))
    for row, entry in enumerate(entries):
        assert entry.start == end
        end += entry.size
        for name, payload in record_of(row).payloads.items():
            place = entry.placements[name]
            stored = [data[at : at + length] for at, length in zip(place.offsets, place.lengths, strict=True)]
            assert stored == [bytes(part) for part in payload.parts()]
            assert place.checksums == [crc32c(part) for part in stored]
    assert data[end:] == CONTAINERS[container].trailer


def test_a_spooled_payload_gives_the_same_bytes(container):
    def written(spool):
        file, frames = io.BytesIO(), [bytes([n]) * 12 for n in range(3)]
        record = Record(0, "a", payloads={"clip": Payload(frames, (3, 2, 2, 3), spool=spool)})
        ShardWriter(file, CONTAINERS[container], FIELDS).add(record)
        return file.getvalue()

    assert written(io.BytesIO()) == written(None)


def test_shards_describe_themselves(tmp_path, container):
    manifest, store = write_dataset(tmp_path, container), open_store(tmp_path)
    schema = guess_schema(store, manifest.shards[0].name, {}, 1)
    assert schema == ShardSchema(container, FIELDS, own=True)
    with open_shard(store, manifest.shards[0].name) as (stream, _):
        found = list(schema.entries(stream))
    stored = entries_at(shardkit.open(tmp_path).index, manifest.fields, np.arange(len(found)))
    assert [(e.row, e.name, e.start, e.size, e.placements) for e in found] == [
        (e.row, e.name, e.start, e.size, e.placements) for e in stored
    ]


def test_a_record_past_four_gibibytes_reads_back(tmp_path, container):
    name, builder, piece = f"shard.{container}", IndexBuilder(FIELDS), io.BytesIO()
    with open(tmp_path / name, "wb") as file:
        writer = ShardWriter(file, CONTAINERS[container], FIELDS)
        builder.add(writer.add(record_of(0)))
        writer.size = file.seek(2**32 + 512)
        builder.add(writer.add(record_of(1)))
        writer.finish()
    builder.write(piece, {})
    shards = [ShardInfo(name, writer.size, writer.checksum, 2)]
    commit(open_store(tmp_path), container, FIELDS, shards, [index_from(piece.getvalue())])
    assert_same(dict(shardkit.open(tmp_path)[1]), values_of(1))
    (tmp_path / name).unlink()


@pytest.mark.parametrize("name", ["__name__", "__key__", "__notes__", "__fields__"])
def test_reserved_field_names_are_refused(container, name):
    with pytest.raises(UsageError, match="--fields"):
        CONTAINERS[container].check_fields([Field(name, "text", inline=True)])


def test_what_a_container_cannot_hold_is_refused_before_it_is_written(container, monkeypatch):
    if container == "tar":
        with pytest.raises(UsageError, match="too long"):
            CONTAINERS["tar"].check_fields([Field("É" * 20, "bytes")])
        assert len({escape(name) for name in ("a.b", "a%2eb", "A.b", "_a", "%5fa")}) == 5
        assert tarfile.TarInfo.frombuf(member_header("0.npy", 9 << 30), "ascii", "strict").size == 9 << 30
        return
    with pytest.raises(UsageError, match="describes"):
        CONTAINERS["tfrecord"].check_fields([Field("a", "bytes"), Field("a/shape", "bytes")])
    monkeypatch.setattr(tfrecord, "MAX_MESSAGE", 100)
    writer = ShardWriter(io.BytesIO(), CONTAINERS["tfrecord"], FIELDS)
    with pytest.raises(DataError, match="--format tar"):
        writer.add(record_of(0))
    assert writer.size == 0
