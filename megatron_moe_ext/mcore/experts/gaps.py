"""Counting the routes that a micro-batch lacks. diagnosis/gaps.py names the columns.

Shapes: L MoE layers of the chunk that take routes, R router rows.
"""

import numpy as np

from megatron_moe_ext.mcore.micro_batch import MicroBatch, Part
from megatron_moe_ext.mcore.step import Forward, Tally
from megatron_moe_ext.rollouts.routes import Routes, declared, has_route

_APPENDED = 4  # tokens, such as an EOS, that a trainer may put after the engine's


class Gaps(Part):
    def finish(self, micro_batch: MicroBatch) -> None:
        forward, tally, step = micro_batch.forward, micro_batch.tally, micro_batch.step
        if not (forward and tally and step and micro_batch.places and micro_batch.batch.counted):
            return
        routers = np.array([not place.hashed for place in micro_batch.places])
        replayed, real = micro_batch.replayed, micro_batch.real
        if real is not None and micro_batch.batch.masked:  # only the device knows its padding
            step.at_end.append(
                lambda: _count(tally, forward, routers, replayed, real.cpu().numpy())
            )
        else:
            _count(tally, forward, routers, replayed, None)


def _count(
    tally: Tally,
    forward: Forward,
    routers: np.ndarray,
    replayed: np.ndarray | None,
    unmasked: np.ndarray | None,
) -> None:
    """`routers` marks the chunk's layers that take routes, and `replayed` has a row for each."""
    expected = forward.rows.expects_route() & (True if unmasked is None else unmasked)
    needed, generated = np.zeros((2, len(expected)), bool)
    for i, rows, positions in forward.rows.sequences if replayed is not None else ():
        if (routes := (sample := forward.samples[i]).routes) is None:
            tally.add(failed=np.count_nonzero(expected[rows]))
            continue
        end = _end_of_routes(routes)
        if unmasked is not None:  # routes that are stored padded hide which token is the last
            expected[rows[positions == end]] = False
        needed[rows] = expected[rows] & ~declared(routes)[positions]
        # With no prompt length, a gap at the end stands for the generation.
        start = sample.prompt_length or end * (routes.num_tokens - 1 - end > _APPENDED)
        generated[rows] = positions >= start

    by_layer = np.outer(routers, [expected.sum(), expected.sum(), 0, needed.sum()])
    if replayed is not None:
        absent = ~replayed[routers] & expected
        by_row = np.zeros(len(needed), np.int64)
        by_layer[routers, 0] = 0
        if absent.any():
            by_layer[routers, 0], by_layer[routers, 2] = absent.sum(1), (absent & needed).sum(1)
            by_row = absent.sum(0)
        pairs = np.stack([by_row, np.full_like(by_row, len(absent))]) * needed
        cells = np.concatenate([pairs, pairs * generated])
        by_sample = np.zeros((len(forward.samples), 4), np.int64)
        for i, rows, _ in forward.rows.sequences:
            by_sample[i] = cells[:, rows].sum(1)
        tally.add_rows("gaps", forward.first, by_sample)
    tally.add_rows("missing", forward.ordinals[0], by_layer)


def _end_of_routes(routes: Routes) -> int:
    """The position after the last one that has a route in any layer."""
    ids = routes.expert_ids[:-1]
    if has_route(ids[-1:]).any():
        return len(ids)
    return int(np.flatnonzero(has_route(ids).any(axis=1)).max(initial=-1)) + 1
