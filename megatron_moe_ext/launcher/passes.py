"""Running micro-batches through Megatron's schedule."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.pipeline_parallel import get_forward_backward_func

from megatron_moe_ext import MoeHandle, Routes
from megatron_moe_ext.launcher.batches import Dataset, MicroBatch

Routing = Callable[[MicroBatch], AbstractContextManager[Any]]


def forward_backward(
    forward_step: Callable[..., Any],
    model: list[Any],
    batches: Sequence[MicroBatch],
    *,
    forward_only: bool = False,
) -> list[Any]:
    """What the loss function reported for each micro-batch. Empty before the last stage."""
    size, length = batches[0].target.shape
    results: list[Any] = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(batches) for _ in model],
        model=model,
        num_microbatches=len(batches),
        seq_length=length * mpu.get_context_parallel_world_size(),
        micro_batch_size=size,
        forward_only=forward_only,
    )
    return results


def sum_over_ranks(values: torch.Tensor) -> torch.Tensor:
    """The sum of what the last stage's DP and CP ranks hold, on every rank."""
    values = values * (mpu.get_tensor_model_parallel_rank() == 0)
    dist.all_reduce(values)
    return values


@torch.no_grad()
def score(
    model: list[Any], moe: MoeHandle, data: Dataset, batches: Sequence[MicroBatch], routing: Routing
) -> tuple[torch.Tensor, dict[MicroBatch, list[Routes]]]:
    """The log-prob of each generated token in `batches` (0 for the others), and any recordings."""
    logprobs = torch.zeros(sum(data.generated), device=torch.cuda.current_device())
    recorded = defaultdict(list)

    def forward_step(batches: Iterator[MicroBatch], chunk: Any) -> Any:
        batch = next(batches)
        with routing(batch) as routes:
            output = chunk(**batch.inputs)
        if routes:
            recorded[batch].append(routes)

        def keep(negative_logprobs: torch.Tensor) -> Any:
            generated = batch.target >= 0
            logprobs[batch.target[generated]] = -negative_logprobs[generated].float()
            return logprobs.new_zeros(()), generated.sum(dtype=torch.int), {}

        return output, keep

    forward_backward(forward_step, model, batches, forward_only=True)
    return sum_over_ranks(logprobs), {key: moe.gather(*parts) for key, parts in recorded.items()}
