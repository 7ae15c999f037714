"""Log-probs over the kept sets, against a dense mask on one rank."""

from types import SimpleNamespace

from tests.support import ranks

# isort: split
import numpy as np
import pytest
import torch
from megatron.core import parallel_state as mpu
from megatron.core.packed_seq_params import PackedSeqParams

import megatron_moe_ext as ext

VOCABULARY, TEMPERATURE = 40, 0.7


def batch(seed):
    """Each sample, its lists of kept ids, its logits `[T, V]` and its loss weights `[2, T]`."""
    rng, found = np.random.default_rng(seed), []
    for length, prompt, kind in [(13, 4, "sets"), (6, 6, "sets"), (9, 1, "mixed"), (7, 3, "none")]:
        tokens, sets = rng.integers(VOCABULARY - 1, size=length), []
        for token in tokens[prompt:]:
            ids = {token, *rng.integers(VOCABULARY - 1, size=rng.choice([0, 1, 3, 30]))}
            whole = kind == "none" or (kind == "mixed" and rng.random() < 0.4)
            sets.append(None if whole else rng.permutation(list(ids)).tolist())
        logits = torch.tensor(rng.normal(size=(length, VOCABULARY)) * 3).float()
        logits[:, -1] = -torch.inf  # as for a padded vocabulary
        sample = ext.Sample(tokens, prompt, sampling_mask=None if kind == "none" else sets)
        weights = torch.tensor(rng.normal(size=(2, length))).float()
        found.append(SimpleNamespace(sample=sample, sets=sets, logits=logits, weights=weights))
    return found


def dense(item):
    """`[T, 2 + V]`: the log-prob, the entropy and the gradient of each position, in fp64."""
    logits, values = item.logits.double().requires_grad_(), torch.zeros_like(item.weights).double()
    for position, ids in enumerate(item.sets, item.sample.prompt_length - 1):
        keep = torch.zeros(VOCABULARY, dtype=torch.bool)
        keep[ids or slice(None)] = True
        row = (logits[position] / TEMPERATURE).masked_fill(~keep, -torch.inf)
        drawn = torch.distributions.Categorical(logits=row.clamp(min=-1e6))
        values[0, position] = drawn.logits[item.sample.token_ids[position + 1]]
        values[1, position] = drawn.entropy()
    ((values * item.weights).sum() + 0 * logits[:, 0].sum()).backward()
    return torch.cat([values.T, logits.grad], 1).detach().float()


def laid_out(rows, packed):
    """This CP rank's `[b, s, ...]` of one tensor `[T, ...]` for each sample, and the packing."""
    cp, rank = mpu.get_context_parallel_world_size(), mpu.get_context_parallel_rank()
    spans, parts = [len(row) + -len(row) % 4 if packed else 16 for row in rows], []
    for row, span in zip(rows, spans, strict=True):
        chunks = torch.cat([row, row.new_zeros(span - len(row), *row.shape[1:])]).chunk(2 * cp)
        parts.append(torch.cat([chunks[rank], chunks[-1 - rank]]))
    if not packed:
        return torch.stack(parts), None
    real, padded = (torch.tensor([0, *sizes]).cumsum(0) for sizes in (map(len, rows), spans))
    return torch.cat(parts)[None], PackedSeqParams(cu_seqlens_q=real, cu_seqlens_q_padded=padded)


def compare(items, packed):
    tp_group, samples = mpu.get_tensor_model_parallel_group(), [item.sample for item in items]
    ids, packing = laid_out([torch.tensor(sample.token_ids) for sample in samples], packed)
    logits, weights, wanted = (
        laid_out(list(map(part, items)), packed)[0]
        for part in (lambda item: item.logits, lambda item: item.weights.T, dense)
    )
    logits, gradient = (
        whole.chunk(tp_group.size(), -1)[tp_group.rank()] for whole in (logits, wanted[..., 2:])
    )
    index = ext.token_index(samples, ids, packing, cp_group=mpu.get_context_parallel_group())
    found = ext.sampling_logprobs(
        logits.requires_grad_(), samples, index, tp_group=tp_group, temperature=TEMPERATURE
    )
    (torch.stack(found, -1) * weights).sum().backward()
    torch.testing.assert_close(torch.stack(found, -1), wanted[..., :2], atol=1e-5, rtol=0)
    torch.testing.assert_close(logits.grad, gradient, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("tp", "cp"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_values_and_gradients_equal_a_dense_mask(tp, cp):
    def rank():
        mpu.initialize_model_parallel(tp, context_parallel_size=cp)
        for seed in range(3):
            # All of them, and then only sets, no generated token, and no set.
            for part in (slice(4), slice(1), slice(1, 2), slice(3, 4)):
                compare(batch(seed)[part], packed=False)
                compare(batch(seed)[part], packed=True)

    ranks.run(tp * cp, rank, timeout=90)


def test_bf16_logits_are_neither_changed_nor_kept_for_backward():
    sample, saved = ext.Sample([1, 2, 3], 1, sampling_mask=[[2, 900], [3]]), []
    logits = torch.zeros(3, 1000, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        found = ext.sampling_logprobs(logits, [sample], [0, 1, 2], tp_group=None, temperature=2)
    torch.testing.assert_close(
        torch.stack(found), np.log(2) * torch.tensor([[-1.0, 0, 0], [1, 0, 0]])
    )
    assert max(saved) < 10 and not logits.any()


@pytest.mark.parametrize(
    ("shape", "index", "temperature", "message"),
    [
        ((3, 1, 8), [[0, 1, 2]], 1, "same order of axes"),
        ((3, 8), [0, 1, 3], 1, "outside the samples' 3 tokens"),
        ((3, 4), [0, 1, 2], 1, "ours holds token 7, but the logits cover 4"),
        ((3, 8), [0, 1, 2], 0, "above 0"),
    ],
)
def test_logits_that_do_not_fit(shape, index, temperature, message):
    samples = [ext.Sample([1, 2, 3], 1, name="ours", sampling_mask=[[2, 7], [3]])]
    with pytest.raises(ext.MoeExtError, match=message):
        ext.sampling_logprobs(
            torch.ones(shape), samples, index, tp_group=None, temperature=temperature
        )


@pytest.mark.parametrize("ids", [[[0, 1, 2, 3], [4, 5, 6, 7]], [[4, 5, 6, 7], [1, 2, 3, 0]]])
def test_an_index_is_refused_for_left_padding_and_another_order(ids):
    with pytest.raises(ext.MoeExtError, match="not these samples' tokens"):
        ext.token_index([ext.Sample([1, 2, 3]), ext.Sample([4, 5, 6, 7])], ids, cp_group=None)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([ext.Sample([1, 2, 3])], "Sequence 1 has 3 tokens in cu_seqlens_q"),
        ([ext.Sample([1, 2]), ext.Sample([4, 5, 6])], "Sequence 0 has 3 tokens in cu_seqlens_q"),
        ([ext.Sample([1, 2, 3]), None], "a Sample for every sequence"),
    ],
)
def test_packed_tokens_that_no_sample_has_are_refused(samples, message):
    packing = SimpleNamespace(cu_seqlens_q=[0, 3, 6], cu_seqlens_q_padded=[0, 4, 8])
    with pytest.raises(ext.MoeExtError, match=message):
        ext.token_index(samples, [[1, 2, 3, 0, 4, 5, 6, 0]], packing, cp_group=None)


def test_an_index_follows_what_packed_seq_params_say_as_replay_does():
    samples = [ext.Sample([1, 2, 3]), ext.Sample([4, 5, 6])]
    rows = ext.token_index(samples, [[1, 2, 3], [4, 5, 6]], PackedSeqParams(), cp_group=None)
    assert rows.tolist() == [[0, 1, 2], [3, 4, 5]]
    packing = PackedSeqParams(cu_seqlens_q=torch.tensor([0, 4, 8]))
    packing.cp_partition_mode = "contiguous"
    second = SimpleNamespace(size=lambda: 2, rank=lambda: 1)
    index = ext.token_index(samples, [[4, 5, 6, 0]], packing, cp_group=second)
    assert index.tolist() == [[3, 4, 5, -1]]
