import gzip
import io
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkit.errors import DamagedError, DataError
from shardkit.formats.containers.tar import member_header, read_groups, read_members, split_name
from tests.formats.foreign import stream_of, tar_bytes

SEGMENT = st.text("ab._é Z9", min_size=1, max_size=70)
NAMES = st.lists(SEGMENT, min_size=1, max_size=4).map("/".join)
MEMBERS = st.lists(st.tuples(NAMES, st.binary(max_size=20) | st.sampled_from([bytes(512), bytes(1025)])), max_size=5)


def members_of(data, sized=True):
    stream = stream_of(data, sized)
    return [(m.name, m.offset, stream.read(m.size, "")) for m in read_members(stream) if not m.is_link]


def groups_of(data):
    return [(group.key, list(group.members)) for group in read_groups(stream_of(data), lambda *_: None)]


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return [(m.name, m.offset_data, archive.extractfile(m).read()) for m in archive if m.isreg()]


def entry(name, kind, **attributes):
    info = tarfile.TarInfo(name)
    info.type = kind
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, b""


@settings(max_examples=60)
@given(MEMBERS, st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]), st.booleans())
def test_members_are_those_of_tarfile(members, format, sized):
    others = [entry("d" * 120, tarfile.DIRTYPE), entry("l", tarfile.SYMTYPE, linkname="x" * 200)]
    data = tar_bytes([*others, *members, entry("p", tarfile.FIFOTYPE, mtime=1.5)], format)
    assert members_of(data, sized) == by_tarfile(data)


def test_a_ustar_prefix_is_part_of_the_name():
    name = "p" * 120 + "/" + "n" * 90 + ".jpg"
    assert members_of(tar_bytes([(name, b"x")], tarfile.USTAR_FORMAT)) == [(name, 512, b"x")]


def test_sizes_in_base_256_and_in_pax_headers():
    stream = stream_of(member_header("a.bin", 9 << 30), sized=False)
    assert next(read_members(stream)).size == 9 << 30
    info = tarfile.TarInfo("a.bin")
    info.size = 9 << 30
    assert next(read_members(stream_of(info.tobuf(tarfile.PAX_FORMAT), sized=False))).size == 9 << 30


@pytest.mark.parametrize("sized", [True, False])
def test_a_claimed_size_is_never_allocated(sized):
    with pytest.raises(DamagedError, match="cut short"):
        members_of(member_header("a.bin", 1 << 70) + bytes(2048), sized)


def test_an_endless_name_is_refused():
    with pytest.raises(DamagedError, match="a name of 500,001 bytes"):
        groups_of(tar_bytes([("a/" * 250_000 + "a", b"")]))


def test_every_cut_before_the_end_mark_is_noticed():
    data = tar_bytes([("a.txt", b"x" * 600), ("b" * 150 + ".txt", b"y")])
    end = by_tarfile(data)[-1][1] + 512
    for size in [*range(0, end + 512, 37), *range(0, end + 512, 512)]:
        with pytest.raises(DamagedError, match="cut short"):
            members_of(data[:size])
    assert len(members_of(data[: end + 512])) == 2


def test_joined_archives_are_read_whole_and_other_trailing_bytes_are_not_ignored():
    first, second = tar_bytes([("a.txt", b"1")]), tar_bytes([("b.txt", b"2")])
    assert groups_of(first + second) == [("a", ["txt"]), ("b", ["txt"])]
    with pytest.raises(DamagedError, match="not valid"):
        groups_of(first + b"x" * 512)


@settings(max_examples=300)
@given(st.text("a._/B", max_size=9))
def test_names_split_as_in_webdataset(name):
    from webdataset.tariterators import base_plus_ext

    key, field = base_plus_ext(name)
    top = name.split("/")[0]
    is_metadata = top.startswith("__") and top.endswith("__") and (len(top) >= 4 or "/" not in name)
    assert split_name(name) == (None if key is None or is_metadata else (key, field.lower()))


def test_only_adjacent_members_group():
    names = ["a.b/c.d.JPG", "a.b/c.cls", "README", "__x__/y.txt", "e.txt", "a.b/c.txt"]
    assert groups_of(tar_bytes([(name, b"") for name in names])) == [
        ("a.b/c", ["d.jpg", "cls"]),
        ("e", ["txt"]),
        ("a.b/c", ["txt"]),
    ]
    with pytest.raises(DataError, match="two members 'txt'"):
        groups_of(tar_bytes([("a.txt", b""), ("a.TXT", b"")]))


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_link_in_a_sample_is_refused(kind):
    with pytest.raises(DataError, match="--hard-dereference"):
        groups_of(tar_bytes([("a.jpg", b"x"), entry("b.jpg", kind, linkname="a.jpg")]))


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_sparse_members_are_refused(format):
    """GNU tar 1.34 wrote these with `--sparse --format=FORMAT`, from a file that is a hole of 1 MiB and one byte."""
    data = gzip.decompress(Path(__file__).with_name(f"sparse-{format}.tar.gz").read_bytes())
    with pytest.raises(DataError, match=r"'a\.bin' is sparse"):
        members_of(data)
