import gc
import mmap
import sys
import tempfile

import pytest

from shardkit.tools.bench.disk import PageCache, cached_share


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux to empty the page cache")
def test_a_mapping_that_only_garbage_holds_does_not_keep_a_run_warm():
    with tempfile.NamedTemporaryFile(dir="/var/tmp", buffering=0) as file:  # /tmp may be in memory.
        file.write(bytes(1 << 18))
        cycle = [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)]
        assert not any(cycle[0].read())
        cycle.append(cycle)
        gc.collect()  # It is old now, so no routine collection frees it.
        del cycle
        cache = PageCache([file.name])
        cache.empty()
        assert cache.doubt is None
        assert cached_share([file.name]) == 0
