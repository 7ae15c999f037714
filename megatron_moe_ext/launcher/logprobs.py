"""The log-probs of generated tokens, without ever holding all their logits.

Shapes: s tokens after the CP slice, b sequences, n generated tokens among them, h hidden size,
v this TP rank's share of the vocabulary, t temperatures.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.utils import get_attr_wrapped_model
from torch.utils.checkpoint import checkpoint

from megatron_moe_ext import Sample, sampling_logprobs
from megatron_moe_ext.launcher.batches import Tensors

_LOGITS_PER_PIECE = 2**26  # 256 MB in fp32


def forward(chunk: Any, batch: Tensors, temperatures: Sequence[float]) -> torch.Tensor:
    """`[n, t]` in the order of `batch.places`, or the hidden state before the last stage."""
    model = get_attr_wrapped_model(chunk, "post_process", return_model_obj=True)
    if not model.post_process:
        return chunk(**batch.inputs)
    head = model.output_layer
    weight = head.weight
    if model.share_embeddings_and_output_weights:
        weight = model.shared_embedding_or_output_weight()
    head.forward = lambda hidden, **_: (hidden, None)  # the model then stops short of the logits
    try:
        hidden = chunk(**batch.inputs).transpose(0, 1).to(weight.dtype)
    finally:
        del head.forward
    if head.sequence_parallel:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
    else:
        hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
    generated, size = batch.target >= 0, max(1, _LOGITS_PER_PIECE // len(weight))
    index = torch.from_numpy(batch.token_index)[generated.cpu()]
    columns = hidden.transpose(0, 1)[generated], batch.labels[generated], index
    # Backward computes each piece's logits again, or it would keep them all.
    pieces = [
        checkpoint(_piece, *part, batch.samples, weight, temperatures, use_reentrant=False)
        for part in zip(*(column.split(size) for column in columns), strict=True)
    ]
    return torch.cat(pieces)


def _piece(
    rows: torch.Tensor,
    labels: torch.Tensor,
    index: torch.Tensor,
    samples: list[Sample],
    weight: torch.Tensor,
    temperatures: Sequence[float],
) -> torch.Tensor:
    """`[n, t]` from rows `[n, h]`, labels and token index `[n]`, and weight `[v, h]`."""
    logits = torch.nn.functional.linear(rows, weight).float()
    if any(sample.sampling_mask for sample in samples):
        group = parallel_state.get_tensor_model_parallel_group()
        over_sets = partial(sampling_logprobs, logits, samples, index, tp_group=group)
        return torch.stack([over_sets(temperature=t)[0] for t in temperatures], dim=1)
    losses = [
        tensor_parallel.vocab_parallel_cross_entropy(logits / t, labels) for t in temperatures
    ]
    return -torch.stack(losses, dim=1)
