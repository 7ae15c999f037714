"""Counting the routes that a micro-batch lacks. diagnosis/gaps.py names the columns.

Shapes: L MoE layers of the chunk that take routes, R router rows.
"""

import math

import numpy as np

from megatron_moe_ext.mcore.micro_batch import MicroBatch, Part
from megatron_moe_ext.mcore.step import Forward, Tally
from megatron_moe_ext.rollouts.routes import declared, declares, has_route, stored
from megatron_moe_ext.rollouts.sample import Sample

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
    rows, samples = forward.rows, forward.samples
    expected = rows.expects_route() & (True if unmasked is None else unmasked)
    by_layer = np.zeros((len(routers), 4), np.int64)
    if replayed is None:
        by_layer[routers, :2] = expected.sum()
        return tally.add_rows("missing", forward.ordinals[0], by_layer)
    ends = [_end_of_routes(s, wanted=unmasked is not None or not s.prompt_length) for s in samples]
    if unmasked is not None:  # routes that are stored padded hide which token is the last
        expected &= rows.position != rows.of_sequence(ends)
    failed = expected & rows.of_sequence([sample.routes is None for sample in samples])
    last_loss = rows.of_sequence(
        [math.inf if s.last_loss is None else s.last_loss for s in samples]
    )
    needed = expected & ~failed & (rows.position < last_loss)
    for i, mine, positions in rows.sequences:
        if (routes := samples[i].routes) is not None and declares(routes):
            needed[mine] &= ~declared(routes)[positions]
    # With no prompt length, a gap at the end stands for the generation.
    starts = [
        sample.prompt_length or end * (len(sample.token_ids) - 1 - end > _APPENDED)
        for sample, end in zip(samples, ends, strict=True)
    ]
    generated = needed & (rows.position >= rows.of_sequence(starts))

    absent = ~replayed[routers] & expected
    by_layer[routers, 1], by_layer[routers, 3], by_row = expected.sum(), needed.sum(), 0
    if absent.any():
        by_layer[routers, 0], by_layer[routers, 2] = absent.sum(1), (absent & needed).sum(1)
        by_row = absent.sum(0)
    cells = (part * weight for part in (needed, generated) for weight in (by_row, len(absent)))
    by_sample = np.stack([np.bincount(rows.sequence, part, len(samples)) for part in cells], axis=1)
    tally.add(failed=failed.sum())
    tally.add_rows("gaps", forward.first, by_sample)
    tally.add_rows("missing", forward.ordinals[0], by_layer)


def _end_of_routes(sample: Sample, wanted: bool) -> int:
    """The position after the last that has a route in any layer, or T - 1 if it is not `wanted`."""
    end = max(len(sample.token_ids) - 1, 0)
    if not wanted or sample.routes is None or has_route(stored(sample.routes)[end - 1 : end]).any():
        return end
    return (
        int(np.flatnonzero(has_route(stored(sample.routes)[:end]).any(axis=1)).max(initial=-1)) + 1
    )
