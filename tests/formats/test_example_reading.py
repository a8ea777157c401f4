import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkit.errors import DamagedError
from shardkit.formats.containers.tfrecord import masked, read_frames
from shardkit.formats.example import BYTES, EMPTY, numbers_of, parse_example
from shardkit.kernels.gather import crc32c
from tests.formats.foreign import MESSAGES, example_bytes, stream_of, tfrecord_bytes

FEATURE = st.one_of(
    st.none(),
    st.lists(st.binary(max_size=200), min_size=1, max_size=3),
    st.lists(st.floats(width=32), min_size=1, max_size=40),
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=40),
)
KEY = st.text(max_size=4)
MESSAGE = st.builds(
    example_bytes,
    st.dictionaries(KEY, FEATURE, max_size=4),
    st.dictionaries(KEY, st.lists(FEATURE, max_size=3), max_size=2),
    st.booleans(),
)


def by_shardkit(data):
    def values(feature):
        if feature.kind in (BYTES, EMPTY):
            return [data[start:end] for start, end in feature.runs]
        return numbers_of(data, feature).tolist()

    features, lists = parse_example(data)
    steps = {name: [values(step) for step in found.steps] for name, found in lists.items()}
    return repr((sorted((name, values(found)) for name, found in features.items()), sorted(steps.items())))


def by_protobuf(data):
    def values(feature):
        return list(getattr(feature, kind).value) if (kind := feature.WhichOneof("kind")) else []

    message = MESSAGES[True].FromString(data)
    steps = {name: [values(step) for step in found.feature] for name, found in message.lists.map.items()}
    return repr((sorted((name, values(found)) for name, found in message.context.map.items()), sorted(steps.items())))


@settings(max_examples=80)
@given(MESSAGE, MESSAGE)
def test_values_are_those_of_protobuf(first, second):
    for data in (first, first + second):  # Messages end to end merge, and of a repeated key the last wins.
        assert by_shardkit(data) == by_protobuf(data)


def test_a_changed_message_is_refused_or_read_as_protobuf_reads_it():
    rng, accepted = np.random.default_rng(0), 0
    original = example_bytes({"a": [1, -2, 300], "b": [b"xy", b""], "c": [0.5]}, {"s": [[1], [2.0], None]})
    for _ in range(3000):
        data = bytearray(original)
        data[rng.integers(len(data))] = rng.choice([0, 1, 2, 8, 10, 13, 18, 26, 128, 255])
        try:
            found = by_shardkit(bytes(data))
        except ValueError:
            continue
        try:
            assert found == by_protobuf(bytes(data)), data
        except DecodeError:
            pytest.fail(f"protobuf refuses {data}")
        accepted += 1
    assert accepted > 100


def test_a_list_in_two_runs_with_its_value_before_its_key():
    def wrap(tag, content):
        return bytes([tag, len(content)]) + content

    feature = wrap(0x1A, wrap(0x0A, b"\x01\x02") + wrap(0x0A, b"\x03"))
    data = wrap(0x0A, wrap(0x0A, wrap(0x12, feature) + wrap(0x0A, b"k")))
    assert by_shardkit(data) == by_protobuf(data) == repr(([("k", [1, 2, 3])], []))


def test_frames_match_the_published_bytes():
    assert masked(crc32c(b"123456789")) == (0xC78AB0E5).to_bytes(4, "little")
    assert list(read_frames(stream_of(bytes.fromhex("000000000000000029039807d8ea82a2")))) == [(0, b"")]


@pytest.mark.parametrize("sized", [True, False])
def test_every_flip_and_every_cut_inside_a_record_is_noticed(sized):
    data = tfrecord_bytes([b"first", b"second"])
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data))]
    cut = [data[:size] for size in range(1, len(data)) if size != 21]
    huge = (1 << 60).to_bytes(8, "little")
    for damaged in [*flipped, *cut, data + bytes(16), huge + masked(crc32c(huge)) + b"x"]:
        with pytest.raises(DamagedError, match="byte"):
            list(read_frames(stream_of(damaged, sized)))
