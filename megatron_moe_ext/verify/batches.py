"""Made-up samples, and a trainer's cut of them. It shares no layout code with the plugin.

Shapes: T tokens of a sample, L layers, E experts, K per token, s local tokens, b batch.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state as mpu
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig

import megatron_moe_ext as ext
from megatron_moe_ext.verify.job import Job

VOCABULARY = 32  # for each TP rank


@dataclass(frozen=True)
class MicroBatch:
    samples: list[ext.Sample]
    inputs: dict[str, Any]
    mask: torch.Tensor  # [b, s]: the tokens that bear a loss
    routes: torch.Tensor  # [L, s * b, K]: of this rank's router rows, or -1


def skewed_load(config: TransformerConfig, step: int) -> np.ndarray:
    """`[L, E]`. The hot experts are neighbours, and move to the next rank with layer and step."""
    experts = config.num_moe_experts
    load, per_rank = np.arange(1, experts + 1) ** -0.5, experts // config.expert_model_parallel_size
    return np.stack([np.roll(load, (step + n) * per_rank) for n in range(config.num_layers)])


def _draw(rng: np.random.Generator, load: np.ndarray, count: int, topk: int) -> np.ndarray:
    """`[count, K]` distinct experts, each as often as `load` `[E]` says, or as K allows."""
    chance, even = topk * load / load.sum(), topk / len(load)
    if chance.max() > 1:
        chance = even + (chance - even) * (1 - even) / (chance.max() - even)
    # K points, 1 apart, cannot meet twice in an interval that is at most 1 long.
    order, points = rng.permutation(len(load)), rng.random((count, 1)) + np.arange(topk)
    return order[np.searchsorted(chance[order].cumsum()[:-1], points)]


def _zigzag(slot: np.ndarray) -> np.ndarray:
    parts = np.split(slot, 2 * mpu.get_context_parallel_world_size())
    rank = mpu.get_context_parallel_rank()
    return np.concatenate([parts[rank], parts[-1 - rank]])


def micro_batch(
    job: Job, config: TransformerConfig, load: np.ndarray, seed: list[int], late: bool
) -> MicroBatch:
    """Two samples, whose last tokens have neither a route nor a loss, as under R3.

    With `late`, the samples have their routes one token late.
    """
    rng, tp = np.random.default_rng(seed), config.tensor_model_parallel_size
    topk, freq, layers = config.moe_router_topk, config.moe_layer_freq, range(config.num_layers)
    sparse = [n for n in layers if (freq[n] if isinstance(freq, list) else n % freq == 0)]
    first = job.tokens // (4 if job.packed else 2)
    sizes, samples, slots = [first, job.tokens - first], [], []
    for size in sizes:
        tokens = rng.integers(VOCABULARY * tp, size=size - rng.integers(3))
        ids = np.stack([_draw(rng, row, len(tokens) - 1, topk) for row in load], axis=1)
        given = np.roll(ids[:, sparse], int(late), axis=0)
        routes = ext.Routes(given, num_tokens=len(tokens))
        samples.append(ext.Sample(tokens, routes=routes, last_loss=len(tokens) - 1))
        # Each position's token, label, position, loss mask and routes, to be cut as one.
        slot = np.zeros((size, 4 + ids[0].size), dtype=np.int64)
        slot[: len(tokens), 0], slot[:, 2], slot[:, 4:] = tokens, np.arange(size), -1
        slot[: len(ids), 1], slot[: len(ids), 3] = tokens[1:], 1
        slot[: len(ids), 4:] = ids.reshape(len(ids), -1)
        slots.append(_zigzag(slot))
    rows = np.concatenate(slots)[None] if job.packed else np.stack(slots)
    table = torch.from_numpy(rows).to(torch.cuda.current_device())  # [b, s, 4 + L * K]

    input_ids, labels, positions, mask = table[..., :4].permute(2, 0, 1).contiguous()
    inputs = dict(input_ids=input_ids, position_ids=positions, attention_mask=None, labels=labels)
    if config.mtp_num_layers:
        inputs["loss_mask"] = mask.float()
    if job.packed:
        bounds = torch.tensor([0, first, job.tokens], dtype=torch.int32, device=table.device)
        inputs["packed_seq_params"] = PackedSeqParams("thd", *[bounds] * 4, sizes[1], sizes[1])
    mine = table[..., 4:].transpose(0, 1)
    if config.sequence_parallel:
        mine = mine.chunk(tp)[mpu.get_tensor_model_parallel_rank()]
    return MicroBatch(samples, inputs, mask, mine.reshape(-1, len(load), topk).transpose(0, 1))
