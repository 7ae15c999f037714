"""Training steps on a new model: with stock Megatron, or through the plugin as integrations do."""

import gc
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

import megatron_moe_ext as ext
from megatron_moe_ext.verify import batches, model, reference
from megatron_moe_ext.verify.job import Job

LOSS = "the loss"


class Refused(ext.MoeExtError):
    """The job is at fault, and not the plugin."""


class Stopped(ext.MoeExtError):
    """The plugin's own checks have ended a step, on all ranks together."""


class Trainer:
    """One model on this rank.

    Attributes:
        results: The last step's `main_grad`s by name, and each token's loss under `LOSS`.
        metrics: The plugin's, of that step.
        seconds: What its forward-backward took.
    """

    def __init__(self, job: Job, plugin: dict[str, Any] | None, nudged: bool) -> None:
        self._job, self._moe = job, None
        if plugin is None:  # the fused router returns before it asks RouterReplay
            self._model, self._optimizer = model.build(job, nudged, moe_router_fusion=False)
        else:
            ext.apply_patches(plugin)
            self._model, self._optimizer = model.build(job, nudged)
            try:
                self._moe = ext.attach(self._model)
            except ext.MoeExtError as error:
                raise Refused(str(error)) from None
        self.config = self._model[0].config
        self.results: dict[str, Tensor] = {}
        self.metrics: dict[str, float] = {}
        self.seconds = 0.0

    def step(self, number: int, load: np.ndarray | None = None, late: bool = False) -> None:
        job, config, losses = self._job, self.config, []
        load = batches.skewed_load(config, number) if load is None else load
        data = [
            batches.micro_batch(job, config, load, [number, mpu.get_data_parallel_rank(), n], late)
            for n in range(job.micro_batches * config.pipeline_model_parallel_size)
        ]

        def forward_step(feed: Iterator, chunk: Any, return_schedule_plan: bool = False) -> tuple:
            batch = next(feed)

            def loss(per_token: Tensor) -> tuple[Tensor, Tensor, dict]:
                losses.append((masked := per_token * batch.mask).detach())
                return masked.sum(), batch.mask.sum().int(), {}

            run = chunk.build_schedule_plan if return_schedule_plan else chunk
            return run(**batch.inputs), loss

        for chunk in self._model:
            chunk.zero_grad_buffer()
        self._optimizer.zero_grad()
        dist.barrier()
        torch.cuda.synchronize()
        start, (size, length) = time.perf_counter(), data[0].mask.shape
        moe, samples = self._moe, [batch.samples for batch in data]
        with ExitStack() as step:
            report = step.enter_context(
                moe.step(samples) if moe else reference.replaying(self._model, data)
            )
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(data) for _ in self._model],
                model=self._model,
                num_microbatches=len(data),
                seq_length=length * config.context_parallel_size,
                micro_batch_size=size,
                forward_only=False,
            )
            try:
                step.close()
            except ext.MoeExtError as error:
                raise (Stopped if moe else Refused)(str(error)) from None
        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - start
        self.metrics = report.metrics() if report else {}
        self.results = {LOSS: torch.cat(losses)} if losses else {}
        for stage, chunk in enumerate(self._model):
            self.results |= {
                f"{name.replace('module.', '')} of chunk {stage}": parameter.main_grad
                for name, parameter in chunk.named_parameters()
                if parameter.requires_grad
            }

    def update(self, number: int) -> None:
        """An optimizer step on made-up gradients, so that all runs keep the very same weights."""
        torch.manual_seed(number)
        for name, gradient in self.results.items():
            if name != LOSS:
                gradient.normal_()
        self._optimizer.step()

    def close(self) -> None:
        """Free the model. DDP's hooks make a cycle through autograd, which Python cannot see."""
        for owner in (*self._model, self):
            vars(owner).clear()
        gc.collect()


@contextmanager
def training(job: Job, plugin: dict[str, Any] | None, nudged: bool = False) -> Iterator[Trainer]:
    """Without `plugin`, which is our config, Megatron is not patched at all."""
    ext.remove_patches()
    yield (trainer := Trainer(job, plugin, nudged))
    ext.remove_patches()
    trainer.close()
