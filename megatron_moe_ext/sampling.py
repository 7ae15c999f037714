"""Log-probs over the tokens that the engine kept, from logits that are split by vocabulary.

Shapes: n rows that predict a generated token, m kept ids in all their sets.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_moe_ext import layout
from megatron_moe_ext.checks import as_array, brief, id_array, positive_number
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.sample import Sample

Group = dist.ProcessGroup | None


def token_index(
    samples: Sequence[Sample], input_ids: Any, packed_seq_params: Any = None, *, cp_group: Group
) -> np.ndarray:
    """Each of `input_ids`' offset in the samples' joined tokens, and -1 for padding.

    The result has the shape of `input_ids`, and is checked against them. For other layouts than
    these, use `index_from_mask`.

    Args:
        samples: The micro-batch's, in order.
        input_ids: This CP rank's `[batch, tokens]`, padded on the right or packed.
        packed_seq_params: Megatron's, for a packed batch.
        cp_group: The ranks that split the tokens, or None.
    """
    fed, lengths = id_array("input_ids", input_ids, "batch", "tokens"), _lengths(samples)
    contiguous = getattr(packed_seq_params, "cp_partition_mode", None) == "contiguous"
    shard = layout.Shard(*_place(cp_group), contiguous_cp=contiguous)
    if (bounds := getattr(packed_seq_params, "cu_seqlens_q", None)) is None:
        index = layout.padded_index(lengths, fed.shape, shard)
    else:
        padded = packed_seq_params.cu_seqlens_q_padded
        held = np.diff(as_array(bounds)).tolist()
        spans = held if padded is None else np.diff(as_array(padded)).tolist()
        index = layout.packed_index(lengths, spans, shard, held)
    tokens = np.concatenate([*(sample.token_ids for sample in samples), [-1]])
    last = np.isin(index, np.cumsum(lengths) - 1)  # a trainer may leave it out
    if index.shape != fed.shape or ((tokens[index] != fed) & (index >= 0) & ~last).any():
        raise MoeExtError(
            "input_ids are not these samples' tokens, padded on the right or packed. Pass the "
            "samples in batch order and the CP group, or build the index with index_from_mask."
        )
    return index


def sampling_logprobs(
    logits: torch.Tensor,
    samples: Sequence[Sample],
    token_index: Any,
    *,
    tp_group: Group,
    temperature: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's log-prob of the next token and its entropy, over that token's kept set.

    Both are fp32, have the shape of `token_index` and carry gradients. Rows that predict no
    generated token get 0. A generated token without a set takes the whole vocabulary, which costs
    several fp32 copies of its row. It is collective over `tp_group`, whose ranks get equal results.

    Args:
        logits: The shape of `token_index`, and then this TP rank's share of the vocabulary. They
            are not changed.
        samples: The micro-batch's, in order.
        token_index: The offset of each row's input token in the samples' joined tokens.
        tp_group: The ranks that split the vocabulary, or None if `logits` have all of it.
        temperature: The engine's. The logits are divided by it.
    """
    index, width = id_array("token_index", token_index, no_rows=True), logits.shape[-1]
    if index.shape != logits.shape[:-1]:
        raise MoeExtError(
            f"logits have the shape {list(logits.shape)}, and token_index {list(index.shape)}. "
            "Pass this rank's part of both, in the same order of axes."
        )
    temperature = positive_number("temperature", temperature)
    ranks, rank = _place(tp_group)
    rows, labels, sizes, ids = _targets(samples, index.ravel(), ranks * width)
    owners = np.arange(len(rows)).repeat(sizes)
    ids, labels = ids - rank * width, labels - rank * width
    mine = (ids >= 0) & (ids < width)
    owners, ids, whole = owners[mine], ids[mine], np.flatnonzero(sizes == 0)

    def put(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(logits.device, non_blocking=True)

    def read(places: np.ndarray, *columns: np.ndarray) -> torch.Tensor:
        where = (*np.unravel_index(rows[places], index.shape), *columns)
        return logits[tuple(map(put, where))].float() / temperature

    def by_set(values: torch.Tensor, how: str) -> torch.Tensor:
        """Unlike `index_add`, it adds in the same order in every pass on a GPU."""
        return torch.segment_reduce(values, how, lengths=lengths, unsafe=True)

    lengths = put(np.bincount(owners, minlength=len(rows)))
    kept = read(owners, ids)  # [m]
    # With no such row, reading would still cost a second gradient as large as the logits.
    full = read(whole) if len(whole) else kept.new_empty(0, width)
    top = by_set(kept.detach(), "max").index_put((put(whole),), full.detach().amax(1))
    if ranks > 1:
        dist.all_reduce(top, dist.ReduceOp.MAX, tp_group)
    of_kept = _terms(kept - top[put(owners)], put(ids == labels[owners]))
    sampled = torch.arange(width, device=logits.device) == put(labels[whole, None])
    of_full = _terms(full - top[put(whole), None], sampled)
    sums = torch.stack([by_set(term, "sum") for term in of_kept], 1)
    sums = sums.index_put((put(whole),), torch.stack([term.sum(1) for term in of_full], 1))
    if ranks > 1:  # Every rank computes the same loss, so its own terms get the sum's gradient.
        dist.all_reduce(total := sums.detach().clone(), group=tp_group)
        sums = total + (sums - sums.detach())
    mass, weighted, picked = sums.unbind(1)
    logprobs, entropy = (
        sums.new_zeros(index.size).index_put((put(rows),), values).view(index.shape)
        for values in (picked - mass.log(), mass.log() - weighted / mass)
    )
    return logprobs, entropy


def _lengths(samples: Sequence[Sample]) -> list[int]:
    if not all(isinstance(sample, Sample) for sample in samples):
        raise MoeExtError(f"samples is {brief(samples)}. Pass a Sample for every sequence.")
    return [len(sample.token_ids) for sample in samples]


def _place(group: Group) -> tuple[int, int]:
    return (1, 0) if group is None else (group.size(), group.rank())


def _terms(logits: torch.Tensor, sampled: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """What each logit adds to its row's mass, mean logit and sampled logit."""
    mass = logits.exp()
    return mass, mass * logits.clamp(min=-1e4), logits.where(sampled, 0)  # 0 x -inf would be NaN


def _targets(samples: Sequence[Sample], index: np.ndarray, vocabulary: int) -> list[np.ndarray]:
    """The rows `[n]`, their next tokens `[n]`, their sets' sizes `[n]` and the sets' ids `[m]`."""
    lengths = _lengths(samples)
    if ((index < -1) | (index >= sum(lengths))).any():
        raise MoeExtError(f"token_index points outside the samples' {sum(lengths)} tokens.")
    parts = [[index[:0]] * 4]
    for i, rows, positions in layout.Rows(index[None], lengths, layout.Shard()).sequences:
        sample, mask = samples[i], samples[i].sampling_mask
        wanted = (positions + 1 >= sample.prompt_length) & (positions + 1 < lengths[i])
        following = positions[wanted] + 1
        labels, sizes, ids = sample.token_ids[following], np.zeros_like(following), following[:0]
        if mask is not None:
            starts, ends = (mask.offsets[following - sample.prompt_length + n] for n in (0, 1))
            sizes = ends - starts
            ids = mask.token_ids[np.arange(sizes.sum()) + (ends - sizes.cumsum()).repeat(sizes)]
        if (largest := max(labels.max(initial=0), ids.max(initial=0))) >= vocabulary:
            raise MoeExtError(
                f"{sample.name or f'Sample {i}'} holds token {largest}, but the logits cover "
                f"{vocabulary}. Pass the model that generated it, and its TP group."
            )
        parts.append([rows[wanted], labels, sizes, ids])
    return [np.concatenate(column, dtype=np.int64) for column in zip(*parts, strict=True)]
