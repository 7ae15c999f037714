"""Trainers' batch layouts, each built here from its description.

tests/trainers runs verl's and ms-swift's own packing functions instead.
"""

import math

from tests.support import ranks
from tests.trainers.probe import ENGINE_IDS, LENGTHS, TOKENS, Probe

# isort: split
import pytest
import torch
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core.packed_seq_params import PackedSeqParams

from megatron_moe_ext import MoeExtError, Routes
from megatron_moe_ext.compat.layouts import index_from_mask
from tests.support.models import Setup


def up(number, multiple):
    return number + -number % multiple


def slots(multiple, total=1):
    """Each sequence's size, with the padding of the total added to the last one."""
    sizes = [up(length, multiple) for length in LENGTHS]
    return [*sizes[:-1], sizes[-1] + -sum(sizes) % total]


def filled(sizes):
    """The sequences, padded to `sizes`. Sizes beyond them are fake sequences."""
    rows = [torch.zeros(size, dtype=torch.int64) for size in sizes]
    for row, tokens in zip(rows, TOKENS, strict=False):
        row[: len(tokens)] = tokens
    return rows


def zigzag(row, cp):
    if cp.size() == 1:
        return row
    parts = row.chunk(2 * cp.size(), dim=-1)
    return torch.cat([parts[cp.rank()], parts[-1 - cp.rank()]], dim=-1)


def params(sizes, padded=None):
    fed, padded = (None if x is None else torch.tensor([0, *x]).cumsum(0) for x in (sizes, padded))
    longest = int((fed if padded is None else padded).diff().max())
    return PackedSeqParams("thd", fed, fed, padded, padded, longest, longest)


def stream(sizes, cp):
    return torch.cat([zigzag(row, cp) for row in filled(sizes)])[None]


def alignment(tp, cp):
    return tp * (2 * cp.size() if cp.size() > 1 else 1)


def verl_jagged(probe, tp, cp):
    routed = torch.nested.as_nested_tensor(ENGINE_IDS, layout=torch.jagged)
    routes = [Routes(ids, num_tokens=n) for ids, n in zip(routed.unbind(), LENGTHS, strict=True)]
    sizes = slots(alignment(tp, cp))
    probe.check(stream(sizes, cp), params(sizes, sizes), routes)


def both_sides():
    """Left-padded prompts and right-padded responses: tokens `[b, 24]` and their routes."""
    tokens, routed = torch.zeros(4, 24, dtype=torch.int64), torch.zeros(4, 24, 4, 2).long()
    for i, left in enumerate([5, 0, 7, 3]):
        tokens[i, left : left + LENGTHS[i]] = TOKENS[i]
        routed[i, left : left + LENGTHS[i] - 1] = ENGINE_IDS[i]
    return tokens, routed


def verl_dense_then_packed(probe, tp, cp):
    tokens, routed = both_sides()
    routes = [Routes(ids[real]) for ids, real in zip(routed, tokens > 0, strict=True)]
    sizes = slots(alignment(tp, cp))
    probe.check(stream(sizes, cp), params(sizes, sizes), routes)


def padded_on_both_sides(probe, tp, cp):
    tokens, _ = both_sides()
    index = index_from_mask(tokens > 0, cp_size=cp.size(), cp_rank=cp.rank())
    probe.check(zigzag(tokens, cp), token_index=index)


def padded_on_the_right(probe, tp, cp):
    probe.check(zigzag(torch.stack(filled([16] * 4)), cp))


def verl_fp8(probe, tp, cp):
    sizes = slots(math.lcm(16, alignment(tp, cp)), total=128 * alignment(tp, cp))
    probe.check(stream(sizes, cp), params(sizes, sizes))


def verl_contiguous(probe, tp, cp):
    sizes = slots(tp * cp.size())
    packed, tokens = params(sizes, sizes), torch.cat(filled(sizes))
    packed.cp_partition_mode = "contiguous"
    probe.check(tokens.chunk(cp.size())[cp.rank()][None], packed)


def slime_zigzag(probe, tp, cp):
    sizes = slots(alignment(1, cp))
    sizes.append(-(sum(sizes) // cp.size()) % (tp * 128) * cp.size())
    probe.check(stream(sizes, cp), params(sizes))


def slime_allgather(probe, tp, cp):
    total = up(sum(LENGTHS), cp.size() * tp * 8)
    tokens = F.pad(torch.cat(TOKENS), (0, total - sum(LENGTHS)))
    mask = torch.arange(total) < sum(LENGTHS)
    index = index_from_mask(mask, cp_size=cp.size(), cp_rank=cp.rank(), contiguous_cp=True)
    # Megatron's own attention cannot take these cu_seqlens, and the rows do not depend on it.
    probe.check(tokens.chunk(cp.size())[cp.rank()][None], token_index=index)


def swift_padding_free(probe, tp, cp):
    unit = alignment(1, cp)
    sizes = slots(unit)
    sizes += [unit] * (-sum(sizes) % (tp * cp.size() * 16) // unit)
    probe.check(stream(sizes, cp), params(sizes))


def nemo_rl_packed(probe, tp, cp):
    sizes = slots(2 * alignment(tp, cp), total=16 * alignment(tp, cp))
    probe.check(stream(sizes, cp), params(sizes, sizes))


def nemo_rl_real_lengths(probe, tp, cp):
    sizes = slots(alignment(tp, cp))
    packed = params(LENGTHS, sizes)
    probe.check(stream(sizes, cp), packed)


LAYOUTS = [
    verl_jagged,
    verl_dense_then_packed,
    verl_fp8,
    verl_contiguous,
    padded_on_both_sides,
    padded_on_the_right,
    slime_zigzag,
    slime_allgather,
    swift_padding_free,
    nemo_rl_packed,
    nemo_rl_real_lengths,
]


@pytest.mark.parametrize("setup", [Setup(), Setup(tp=2, cp=2, ep=2)], ids=["one-rank", "tp2-cp2"])
def test_each_token_gets_its_own_route(setup):
    """One launch serves all layouts. A failure's traceback names the layout."""

    def rank():
        probe = Probe(setup)
        for layout in LAYOUTS:
            layout(probe, setup.tp, mpu.get_context_parallel_group())

    ranks.run(setup.world, rank, timeout=60)


def test_index_from_mask():
    mask = [[0, 1, 1, 1], [1, 1, 0, 0]]
    assert index_from_mask(mask).tolist() == [[-1, 0, 1, 2], [3, 4, -1, -1]]
    assert index_from_mask(mask, cp_size=2).tolist() == [[-1, 2], [3, -1]]
    assert index_from_mask(mask, cp_size=2, contiguous_cp=True).tolist() == [[-1, 0], [3, 4]]


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (torch.ones(1, 1, 4, 4), {}, "not a causal or additive"),
        (torch.tensor([[0, -math.inf]]), {}, "not a causal or additive"),
        ([[1] * 6], {"cp_size": 2}, "multiple of 4"),
        ([[1] * 4], {"cp_size": 2, "cp_rank": 2}, "cp_rank is 2"),
    ],
)
def test_index_from_mask_names_bad_input(mask, options, message):
    with pytest.raises(MoeExtError, match=message):
        index_from_mask(mask, **options)
