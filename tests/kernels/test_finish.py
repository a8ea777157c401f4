import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkit.kernels import _compiled
from shardkit.kernels.pixels.finish import TYPES, Finish, holder_of


def assert_equals_twin(finish, source, axis):
    shape = source.shape if axis is None else np.moveaxis(source, -1, axis).shape
    # One item in, so that the target is not aligned for vectors.
    ours, twins = (np.zeros(source.size + 2, holder_of(finish.dtype)) for _ in range(2))
    finish(source, ours[1:-1].reshape(shape), axis)
    finish.twin(source, twins[1:-1].reshape(shape), axis)
    assert np.array_equal(ours, twins, equal_nan=True)
    return ours[1:-1].reshape(shape)


@given(
    st.sampled_from(TYPES[:-1]),
    st.sampled_from(TYPES[-3:]),
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 45), st.sampled_from([1, 2, 3, 4, 7, 13])),
    st.sampled_from([None, 1, 2]),
    st.booleans(),
    st.sampled_from([(-math.inf, math.inf), (-3.5, 100.25)]),
    st.sampled_from([1, -1, 2]),
)
def test_the_kernel_equals_its_twin(level, source_type, dtype, shape, axis, by_channel, window, step):
    rng = np.random.default_rng(shape)
    source = np.frombuffer(rng.bytes(math.prod(shape) * np.dtype(source_type).itemsize), source_type).reshape(shape)
    offsets, scales = (tuple(rng.normal(size=shape[-1] if by_channel else 1).tolist()) for _ in range(2))
    assert_equals_twin(Finish(dtype, offsets, scales, *window), source[:, ::step], axis)


def test_every_half_widens_exactly_and_every_tie_rounds_to_even(level):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[None]
    widened = assert_equals_twin(Finish("float32"), halves, None)
    assert np.array_equal(widened, halves, equal_nan=True)
    finite = widened[:, :0x7C00]
    assert_equals_twin(
        Finish("float16"), np.append((finite[:, 1:] + finite[:, :-1]) / 2, np.float32(65520))[None], None
    )


@pytest.mark.parametrize("dtype", TYPES[-3:])
def test_a_batch_larger_than_the_cache_is_streamed(level, dtype):
    source = np.random.default_rng(0).integers(0, 256, (15, 223, 221, 3), dtype=np.uint8)
    found = assert_equals_twin(Finish(dtype, (1, 2, 3), (0.5, 1, 2)), source, 1)
    assert dtype == "bfloat16" or np.array_equal(found[:, 2], (source[..., 2] - 3.0) * 2)


@pytest.mark.parametrize(
    "change",
    [
        {1: 7},
        {1: -1},
        {3: 0},
        {3: 8},
        {2: bytearray(47)},
        {4: 0},
        {4: 2**62},
        {5: 0},
        {5: 5},
        {5: -(2**63)},
        {7: bytes(8)},
    ],
)
def test_no_number_reaches_memory_unchecked(change):
    constants = bytes(4 * 3072)
    arguments = dict(enumerate([bytes(12), 0, bytearray(48), 5, 4, 3, True, constants, constants, 0, 1]))
    _compiled.finish(*arguments.values())
    with pytest.raises(ValueError, match=r"types|do not fit"):
        _compiled.finish(*(arguments | change).values())
