"""Joining nearby byte ranges into fewer, longer reads."""

from typing import NamedTuple

import numpy as np

from shardkit.storage.store import Int64s, Ranges


class Spans(NamedTuple):
    """Span `s` of `ranges` covers the original ranges numbered `order[bounds[s] : bounds[s + 1]]`."""

    ranges: Ranges
    order: Int64s
    bounds: Int64s


def join_ranges(ranges: Ranges, max_gap: int, max_span: int) -> Spans:
    """Join ranges of one file that lie at most `max_gap` apart. A span's ranges all start within `max_span` bytes."""
    order = np.lexsort((ranges.offsets, ranges.files))
    files, offsets = ranges.files[order], ranges.offsets[order]
    ends = offsets + ranges.lengths[order]
    opens = np.ones(len(order), bool)
    opens[1:] = (
        (files[1:] != files[:-1])
        | (offsets[1:] - ends[:-1] > max_gap)
        | (offsets[1:] // max_span != offsets[:-1] // max_span)
    )
    firsts = np.flatnonzero(opens)
    lengths = np.maximum.reduceat(ends, firsts) - offsets[firsts]
    return Spans(Ranges(files[firsts], offsets[firsts], lengths), order, np.append(firsts, len(order)))
