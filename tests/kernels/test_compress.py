import numpy as np
import pytest
import zstandard

from shardkit.kernels import _compiled
from shardkit.kernels.compress import SHUFFLED, BadPartError, Spans, compress, decompress, decompress_twin

BOTH = pytest.mark.parametrize("run", [decompress, decompress_twin])
RAMP = np.arange(3000, dtype=np.int16)


def spans(data, lengths, gap=0):
    lengths = np.array(lengths, np.int64)
    return Spans(data, np.cumsum(lengths + gap) - lengths, lengths)


def expanded(run, parts, sizes):
    """Each part's bytes, after checking that nothing between or after them was touched."""
    out = np.full(sum(sizes) + 3 * len(sizes) + 3, 0xEE, np.uint8)
    targets = spans(out, sizes, gap=3)
    try:
        run(spans(np.frombuffer(b"".join(parts), np.uint8), list(map(len, parts))), targets)
        return [target.tobytes() for target in targets.each()]
    finally:
        for target in targets.each():
            target[:] = 0xEE
        assert (out == 0xEE).all()


@BOTH
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("counts", [(1, 17, 1001, 70_001), (5, 0, 900)])
def test_parts_come_back_as_they_were(run, dtype, counts):
    rng = np.random.default_rng(0)
    arrays = [(np.arange(count) // 8 + rng.integers(0, 200, count)).astype(dtype) for count in counts]
    parts = [compress(array, None) for array in arrays]
    found = expanded(run, parts, [array.nbytes for array in arrays])
    assert found == [array.tobytes() for array in arrays]


def test_bytes_are_shuffled_only_where_that_helps():
    few_values = (np.random.default_rng(0).integers(0, 50, 30_000) / 255).astype(np.float32)
    assert compress(RAMP, None).startswith(SHUFFLED)
    assert len(compress(RAMP, None)) < len(zstandard.compress(RAMP.tobytes())) / 2
    assert zstandard.decompress(compress(few_values, None)) == few_values.tobytes()


@BOTH
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_grey_stored_as_rgb_costs_little_more_than_grey(run, dtype):
    grey = np.random.default_rng(0).integers(0, 256, (64, 64, 1)).astype(dtype)
    part = compress(rgb := grey.repeat(3, axis=2), None)
    assert len(part) < 1.05 * len(compress(grey, None))
    assert expanded(run, [part], [rgb.nbytes]) == [rgb.tobytes()]


FORGED = {
    "too much": zstandard.compress(bytes(10**6)),
    "too little": zstandard.compress(bytes(5998)),
    "too much, unannounced": zstandard.ZstdCompressor(write_content_size=False).compress(bytes(10**6)),
    "two halves": zstandard.compress(bytes(3000)) * 2,
    "cut": compress(RAMP, None)[:-5],
    "only the mark": SHUFFLED,
    "only the mark and a width": SHUFFLED + b"\2\0\0\0",
    "two marks": (SHUFFLED + b"\2\0\0\0") * 2,
    **{f"width {n}": SHUFFLED + n.to_bytes(4, "little") + zstandard.compress(bytes(6000)) for n in (0, 7, 2**32 - 1)},
    "nothing": b"",
    "no frame": bytes(range(100)),
}


@BOTH
@pytest.mark.parametrize("forged", FORGED)
def test_a_part_of_another_size_is_refused_by_its_number(run, forged):
    good = compress(RAMP, None)
    with pytest.raises(BadPartError) as caught:
        expanded(run, [good, FORGED[forged], good], [RAMP.nbytes] * 3)
    assert caught.value.number == 1


@BOTH
def test_an_empty_array_takes_nothing_from_its_frame(run):
    with pytest.raises(BadPartError, match="1,000,000 bytes, not 0"):
        expanded(run, [FORGED["too much"]], [0])


@pytest.mark.parametrize(("start", "width"), [(-1, 2), (3, 2), (2**63 - 1, 2), (0, 4), (0, 0)])
def test_the_kernel_checks_its_bounds(start, width):
    out = np.zeros(8, np.uint8)
    with pytest.raises(ValueError, match=r"not fit|not agree"):
        _compiled.unshuffle([b"abcdef"], np.array([width]), out, np.array([start]))
    assert not out.any()
