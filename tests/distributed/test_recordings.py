"""Long recordings, which travel between the ranks in pieces."""

import ctypes
import os
import resource
import sys

from tests.support import ranks

# isort: split
import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_moe_ext.layout import Rows, Shard
from megatron_moe_ext.mcore.experts import recordings
from megatron_moe_ext.rollouts.routes import Routes, absent_layers, make_routes

LAYERS, TOPK, CPU = 94, 8, torch.device("cpu")


def ids_of(tokens, layers):
    """`[tokens, layers, TOPK]`, in which neighbours along every axis differ."""
    cells = (np.asarray(layers)[:, None] * 11 + np.arange(TOPK)).astype(np.int16)
    return (np.asarray(tokens) % 509).astype(np.int16)[:, None, None] + cells


def gathering(lengths):
    """Two stages with two chunks each."""
    by_chunk = [[], []]
    for tokens in np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]):
        for chunk, part in enumerate(by_chunk):
            absent = np.flatnonzero(np.arange(LAYERS) % 4 != 2 * chunk + dist.get_rank())
            ids = ids_of(tokens, range(LAYERS))
            ids[:, absent] = -1
            part.append(make_routes(ids, absent.tolist()))
    return lambda: recordings.gather(by_chunk, dist.group.WORLD, CPU)


def collecting(lengths):
    """Two ranks that hold every second token, and a row of padding."""
    tokens = np.append(np.arange(dist.get_rank(), sum(lengths), 2), -1)
    rows = Rows(tokens[None], lengths, Shard())
    ids = torch.from_numpy(ids_of(tokens, range(LAYERS))).permute(1, 2, 0)
    return lambda: recordings.collect(
        ids, rows, [dist.group.WORLD], range(LAYERS), LAYERS, [None] * len(lengths)
    )


def peak_over_result(prepare, lengths):
    prepare([2])()  # Loads the code.
    work = prepare(lengths)
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as sizes:
        now = int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    # Fill up to the peak so far, so that whatever the work takes raises it.
    ballast = np.ones(max(peak() - now, 0), np.int8)
    routes = work()
    taken = peak() - now - ballast.nbytes
    assert [item.num_tokens for item in routes] == lengths
    assert not any(map(absent_layers, routes))
    ids = np.concatenate([item.expert_ids for item in routes])
    assert np.array_equal(ids, ids_of(range(sum(lengths)), range(LAYERS)))
    return taken / ids.nbytes


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory figures")
def test_long_recordings_are_exact_and_take_at_most_twice_their_size():
    def rank():
        wide = [Routes([[[40000 if dist.get_rank() else -1]]])]
        assert recordings.gather([wide], dist.group.WORLD, CPU) == [Routes([[[40000]]])]
        return [
            peak_over_result(way, [8000, 1, 8000, 8000, 8000]) for way in (gathering, collecting)
        ]

    for figures in ranks.run(2, rank):
        assert 0.9 < min(figures) <= max(figures) <= 2
