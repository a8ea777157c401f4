import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkit import kernels
from shardkit.kernels import _compiled
from shardkit.kernels.gather import crc32c
from shardkit.kernels.pack import Seal, Slices, length_of, masked, pack

DATA = np.random.default_rng(0).integers(0, 256, 40_000, dtype=np.uint8)
LENGTHS = st.sampled_from([0, 1, 7, 8, 63, 767, 768, 769, 12288, 12289]) | st.integers(0, 20_000)


@st.composite
def records(draw):
    count, pieces = draw(st.integers(1, 4)), []

    def numbers(each):
        return each | st.lists(each, min_size=count, max_size=count).map(np.array)

    slices = st.builds(
        Slices, st.just(DATA), numbers(st.integers(0, 20_000)), numbers(LENGTHS), st.booleans(), st.none()
    )
    for number in range(draw(st.integers(1, 6))):
        pieces.append(draw(st.binary(max_size=9) | slices | st.builds(Seal, st.integers(0, number))))
    return pieces, count


@settings(max_examples=40)
@given(records())
def test_the_kernel_equals_its_twin(level, wanted):
    found = pack(*wanted)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "compiled", None)
        expected = pack(*wanted)
    assert all(map(np.array_equal, found, expected))


def test_records_are_their_pieces_in_turn():
    rows = Slices.of_rows(np.array([[1], [2]], ">u2"))._replace(is_checked=True)
    pieces = [b"<", Slices(b"abc", np.array([2, 0]), np.array([1, 3])), rows, Seal(2)]
    packed = pack(pieces, 2)
    assert packed.data.tobytes() == b"<c\1\0" + masked(crc32c(b"c\1\0")) + b"<abc\2\0" + masked(crc32c(b"abc\2\0"))
    assert (packed.starts.tolist(), length_of(pieces).tolist()) == ([0, 8], [8, 10])
    assert (packed.offsets.tolist(), packed.checksums.tolist()) == ([[2, 12]], [[crc32c(b"\1\0"), crc32c(b"\2\0")]])


@pytest.mark.parametrize("wrong", [-3, 100, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("piece", [0, 1])
@pytest.mark.parametrize("column", ["kinds", "starts", "lengths", "places"])
def test_no_number_reaches_memory_unchecked(column, piece, wrong):
    columns = {"kinds": [-1, 0], "starts": [0, 0], "lengths": [5, 4], "places": [0, 5]}
    columns[column][piece], out = wrong, np.zeros(100, np.uint8)
    with pytest.raises(ValueError, match=r"a piece|a seal"):
        _compiled.pack((b"12345", b"1234"), *map(np.array, columns.values()), out, np.zeros(2, np.uint32))
    assert not out.any()


@pytest.mark.parametrize(("lengths", "places"), [([5, 4], [5, 0]), ([5, 1], [0, 8])])
def test_a_seal_is_four_bytes_after_its_pieces(lengths, places):
    columns = map(np.array, ([-1, 0], [0, 0], lengths, places))
    with pytest.raises(ValueError, match="a seal"):
        _compiled.pack((b"12345", b"1234"), *columns, np.zeros(10, np.uint8), np.zeros(2, np.uint32))


@pytest.mark.parametrize("longer", range(5))
def test_columns_of_other_lengths_are_refused(longer):
    *columns, checksums = (np.zeros(1 + (at == longer), np.uint32 if at == 4 else np.int64) for at in range(5))
    with pytest.raises(ValueError, match="differ in length"):
        _compiled.pack((b"",), *columns, np.zeros(9, np.uint8), checksums)


def test_a_source_must_be_bytes_in_one_run():
    with pytest.raises(ValueError, match="contiguous"):
        pack([b"first", Slices(DATA[::2], 0, 5)], 1)


def test_a_piece_may_be_read_straight_to_its_place(level):
    starts, lengths = np.array([5, 900]), np.array([800, 3])

    def fill(out, places):
        for start, length, place in zip(starts, lengths, places, strict=True):
            out[place : place + length] = DATA[start : start + length]
        return [crc32c(DATA[start : start + length]) for start, length in zip(starts, lengths, strict=True)]

    copied, filled = Slices(DATA, starts, lengths, True), Slices(b"", 0, lengths, True, fill)
    np.testing.assert_equal(*(pack([b"head", piece, Seal(2)], 2) for piece in (copied, filled)))
