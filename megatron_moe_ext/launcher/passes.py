"""Running micro-batches through Megatron's schedule."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.pipeline_parallel import get_forward_backward_func

from megatron_moe_ext import MoeHandle, Routes
from megatron_moe_ext.launcher import logprobs
from megatron_moe_ext.launcher.batches import Dataset, Tensors


def forward_backward(
    forward_step: Callable[..., Any],
    model: list[Any],
    batches: Sequence[Tensors],
    *,
    forward_only: bool = False,
) -> list[Any]:
    """What the loss function reported for each micro-batch. Empty before the last stage."""
    size, length = batches[0].target.shape
    return get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(batches) for _ in model],
        model=model,
        num_microbatches=len(batches),
        seq_length=length * mpu.get_context_parallel_world_size(),
        micro_batch_size=size,
        forward_only=forward_only,
    )


def sum_over_ranks(values: torch.Tensor) -> torch.Tensor:
    """The sum of what the last stage's DP and CP ranks hold, on every rank."""
    values = values * (mpu.get_tensor_model_parallel_rank() == 0)
    dist.all_reduce(values)
    return values


@torch.no_grad()
def score(
    model: list[Any],
    data: Dataset,
    batches: Sequence[Tensors],
    temperature: float | Sequence[float] = 1.0,
    progress: Callable[..., None] | None = None,
) -> torch.Tensor:
    """The log-prob of each generated token.

    A list of temperatures gives a column for each. `progress` is told of each micro-batch.
    """
    temperatures = temperature if isinstance(temperature, Sequence) else [temperature]
    found = torch.zeros(len(data.owners), len(temperatures), device=torch.cuda.current_device())
    calls = itertools.count()

    def forward_step(rest: Iterator[Tensors], chunk: Any) -> Any:
        if progress is not None:
            progress(done=next(calls) // len(model), total=len(batches))
        batch = next(rest)
        output = logprobs.forward(chunk, batch, temperatures)

        def keep(values: torch.Tensor) -> Any:
            found[batch.places] = values
            return found.new_zeros(()), found.new_tensor(len(values), dtype=torch.int), {}

        return output, keep

    forward_backward(forward_step, model, batches, forward_only=True)
    return sum_over_ranks(found if temperatures is temperature else found[:, 0])


def by_rollout(
    moe: MoeHandle, batches: Sequence[Tensors], recorded: list[list[Routes]]
) -> list[Routes]:
    """Each rollout's whole recording, on every rank."""
    mine: dict[int, Routes] = {}
    for batch, routes in zip(batches, recorded, strict=True):
        mine.update(zip(batch.members, moe.gather(routes), strict=False))
    shares: list[Any] = [None] * mpu.get_data_parallel_world_size()
    dist.all_gather_object(shares, mine, group=mpu.get_data_parallel_group())
    return [routes for _, routes in sorted(item for share in shares for item in share.items())]
