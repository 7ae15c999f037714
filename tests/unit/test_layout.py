"""Which token each router row holds. The references here are plain loops over lists."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_moe_ext import MoeExtError, Routes, layout
from megatron_moe_ext.layout import Rows, Shard

seeded = settings(max_examples=60, derandomize=True, deadline=None)
batches = given(
    lengths=st.lists(st.integers(0, 20), min_size=1, max_size=4),
    cp=st.sampled_from([1, 2, 3]),
    sp=st.sampled_from([1, 2, 4]),
    packed=st.booleans(),
    contiguous=st.booleans(),
)


def every_rank(lengths, cp, sp, packed, contiguous):
    slots = [n + 1 + -(n + 1) % (2 * cp * sp) for n in lengths]
    for cp_rank, sp_rank in np.ndindex(cp, sp):
        shard = Shard(cp, cp_rank, sp, sp_rank, contiguous)
        if packed:
            index = layout.packed_index(lengths, [*slots, 2 * cp * sp], shard)
        else:
            index = layout.padded_index(lengths, (len(lengths), max(slots) // cp), shard)
        yield Rows(index, lengths, shard)


@seeded
@batches
def test_every_real_token_reaches_exactly_one_row(lengths, cp, sp, packed, contiguous):
    ranks = list(every_rank(lengths, cp, sp, packed, contiguous))
    found = sorted(tuple(token) for rows in ranks for token in rows.tokens().tolist())
    assert found == [(i, position) for i, n in enumerate(lengths) for position in range(n)]
    assert sum(rows.expects_route().sum() for rows in ranks) == sum(n - 1 for n in lengths if n)


@seeded
@batches
def test_gathering_inverts_slicing(lengths, cp, sp, packed, contiguous):
    rng = np.random.default_rng(0)
    whole = [rng.random((n, 4, 500)).argsort()[..., :3] for n in lengths]
    gathered = [np.full((n, 2, 3), -2) for n in lengths]
    for rows in every_rank(lengths, cp, sp, packed, contiguous):
        ids = rows.take(
            [Routes(part) for part in whole], [[1, 3]] * len(whole), whole[0].shape[2], 999
        )[0].transpose(2, 0, 1)
        assert (ids[~rows.real] == -1).all()
        for (sequence, position), row in zip(rows.tokens(), ids[rows.real], strict=True):
            gathered[sequence][position] = row
    for part, back in zip(whole, gathered, strict=True):
        np.testing.assert_array_equal(back, part[:, [1, 3]])


def offsets(index, lengths, shard):
    return Rows(index, lengths, shard).offset.tolist()


def test_rows_are_sequence_first_and_sp_cuts_the_sequence_axis():
    index = layout.padded_index([2, 2], (2, 2), Shard())
    assert offsets(index, [2, 2], Shard()) == [0, 2, 1, 3]
    assert offsets(index, [2, 2], Shard(sp_size=2)) == [0, 2]


@pytest.mark.parametrize(("contiguous", "kept"), [(True, [0, 1, 2, 3]), (False, [0, 1, 6, 7])])
def test_context_parallel_order(contiguous, kept):
    shard = Shard(cp_size=2, contiguous_cp=contiguous)
    assert layout.packed_index([8], [8], shard).tolist() == [kept]
    assert layout.padded_index([8], (1, 4), shard).tolist() == [kept]


def test_last_tokens_without_a_row_do_not_shift_the_next_sequence():
    routes = [Routes([[[1]], [[2]]], num_tokens=3), Routes([[[3]]], num_tokens=2)]
    rows = Rows(layout.packed_index([3, 2], [3, 2], Shard()), [3, 2], Shard())
    assert rows.take(routes, [[0], [0]], 1, 999)[0].ravel().tolist() == [1, 2, -1, 3, -1]


def test_a_trainer_may_leave_out_last_tokens():
    assert layout.packed_index([3, 4], [2, 3], Shard()).tolist() == [[0, 1, 3, 4, 5]]
    assert layout.packed_index([3, 4], [4, 4], Shard(), [2, 3]).tolist() == [
        [0, 1, -1, -1, 3, 4, 5, -1]
    ]


def test_aligned_slots_move_the_routes_with_the_tokens():
    [index] = layout.packed_index([3, 5], [16, 16], Shard())
    assert np.flatnonzero(index >= 0).tolist() == [0, 1, 2, 16, 17, 18, 19, 20]


def test_context_parallel_padding_needs_no_rows():
    routes = Routes(np.arange(4).reshape(4, 1, 1), num_tokens=5)
    shards = [Shard(2, 0), Shard(2, 1)]
    rows = [Rows(layout.packed_index([5], [8], shard), [5], shard) for shard in shards]
    taken = [part.take([routes], [[0]], 1, 999)[0].ravel().tolist() for part in rows]
    assert taken == [[0, 1, -1, -1], [2, 3, -1, -1]]


def test_repeated_ids_become_gaps_and_wide_ids_survive():
    ids = np.array([[[0, 0]], [[5, 5]], [[1, 300]]], dtype=np.uint16)
    rows = Rows(np.arange(3)[None], [3], Shard())
    assert rows.take([Routes(ids)], [[0]], 2, 999)[0][0].T.tolist() == [
        [-1, -1],
        [-1, -1],
        [1, 300],
    ]


@seeded
@given(rows=st.integers(1, 30), ep=st.integers(1, 8), home=st.integers(1, 5), k=st.integers(1, 8))
def test_padding_is_distinct_and_even(rows, ep, home, k):
    k = min(k, ep * home)
    experts = layout.padding_experts(rows, k, ep * home, ep)
    assert all(len(set(row)) == k for row in experts.T.tolist())
    assert np.ptp(np.bincount(experts.ravel() // home, minlength=ep)) == bool(rows * k % ep)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layout.padded_index([3], (2, 4), Shard()), "1 sequences for a batch of 2"),
        (lambda: layout.padded_index([3, 7], (2, 5), Shard()), "Sequence 1 has 7.*truncate"),
        (lambda: layout.packed_index([2, 2], [4], Shard()), "Got 2 sequences"),
        (lambda: layout.packed_index([3], [4, 4], Shard(), [3, 2]), "Sequence 1 has 2 tokens"),
        (lambda: layout.packed_index([5], [6], Shard(2)), "Pad to a multiple of 4"),
        (lambda: layout.check_index(np.zeros((1, 2)), [[5, 6]], Shard()), "float64"),
        (lambda: layout.check_index(np.array([[0, 2]]), [[5, 6]], Shard()), "runs from 0 to 2"),
        (lambda: layout.check_index(np.array([[0, 0]]), [[5, 6]], Shard()), "offset 0 twice"),
        (
            lambda: layout.check_index(np.array([[0, 2]]), [[5, 6, 7]], Shard()),
            "leaves out offset 1",
        ),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(call, message):
    with pytest.raises(MoeExtError, match=message):
        call()
