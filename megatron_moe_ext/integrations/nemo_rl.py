"""NeMo-RL's Megatron policy worker. `moe-ext run` loads it, and so does `worker_extension()`."""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.session import (
    MicroBatches,
    Session,
    compare_logprobs,
    last_set,
    sample,
    session_of,
    take_over,
)
from megatron_moe_ext.integrations.trainer import Call, Trainer, seldom

__all__ = ["worker_extension"]

_NEMO = Trainer.registered("nemo_rl")
_WORKER = "nemo_rl.models.policy.workers.megatron_policy_worker"
_TRAIN, _ROUTES = "nemo_rl.models.megatron.train", "routed_experts"
# Each policy model's config and learning-rate scheduler.
_setups: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()
_trained: list[Session] = []

take_over(_NEMO, _TRAIN)


def _is_policy() -> bool:
    """A value model's worker trains too, and has a module of its own."""
    return _WORKER in sys.modules


def worker_extension() -> str:
    """The value for `Policy(worker_extension_cls_fqn=...)`. Call it in the driver."""
    from nemo_rl.distributed.ray_actor_environment_registry import ACTOR_ENVIRONMENT_REGISTRY

    name = f"{__name__}.MegatronPolicyWorker"
    ACTOR_ENVIRONMENT_REGISTRY[name] = ACTOR_ENVIRONMENT_REGISTRY[f"{_WORKER}.MegatronPolicyWorker"]
    return name


def __getattr__(name: str) -> Any:
    """The worker class. Its base can be imported only in the workers' own environment."""
    if name != "MegatronPolicyWorker":
        raise AttributeError(name)
    import ray

    stock = importlib.import_module(_WORKER)

    class MegatronPolicyWorker(stock.MegatronPolicyWorkerImpl):  # type: ignore[name-defined]
        # Ray sends the class by value. This reference makes the worker import this module.
        moe_ext = staticmethod(worker_extension)

    runtime_env = stock.get_runtime_env_for_policy_worker("megatron_policy_worker")
    return ray.remote(runtime_env=runtime_env)(MegatronPolicyWorker)


@_NEMO.around(f"{_WORKER}:setup_model_and_optimizer")
def _start(stock: Call, policy_cfg: Any, megatron_cfg: Any) -> Any:
    megatron_cfg.model.moe_enable_routing_replay = False
    built = stock()
    _setups[built.model] = policy_cfg, built.scheduler
    return built


class _Batches(Iterator[Any]):
    """NeMo-RL's iterator, and the routes that were taken out of its micro-batches."""

    def __init__(self, processed: Iterator[Any], taken: list[dict[str, Any]]) -> None:
        self._processed, self._taken = processed, taken

    def __next__(self) -> Any:
        return next(self._processed)

    def samples(self) -> MicroBatches:
        return [
            [_sample(batch, row) for row in range(len(batch["input_ids"]))] for batch in self._taken
        ]


def _sample(batch: dict[str, Any], row: int) -> ext.Sample:
    tokens = batch["input_ids"][row]
    length = int(batch["input_lengths"][row]) if "input_lengths" in batch else len(tokens)
    ids, facts = _real(batch[_ROUTES][row, :length]) if _ROUTES in batch else None, {}
    if "token_mask" in batch:
        generated = batch["token_mask"][row, :length]
        facts["prompt_length"] = int((generated.cumsum(0) == 0).sum())
        facts["last_loss"] = max(last_set(generated), 0)
    elif ids is not None:  # only the training pass can tell whether those rows matter
        ids = ext.Routes(ids, num_tokens=length).with_live((ids < 0).all(axis=(1, 2)))
    return sample(tokens[:length], ids, **facts)


def _real(ids: Any) -> Any:
    """`[tokens, layers, topk]`, with -1 for the rows that NeMo-RL made up.

    It gives experts 0, 1, ... to the last generated token and to the environment's closing message.
    """
    ids = ids.numpy().astype(np.int16)
    end = len(ids)
    while end and (ids[end - 1] == np.arange(ids.shape[2])).all():
        end -= 1
    ids[end:] = -1
    return ids


@_NEMO.around("nemo_rl.models.megatron.data:make_processed_microbatch_iterator", _is_policy)
def _take_routes(stock: Call, raw_iterator: Iterator[Any]) -> _Batches:
    """Before NeMo-RL moves all of them to the device and packs them."""
    raw, keys = list(raw_iterator), ("input_ids", "input_lengths", "token_mask", _ROUTES)
    taken = [{key: batch[key].cpu() for key in keys if key in batch} for batch in raw]
    for batch in raw:
        batch.pop(_ROUTES, None)
    return _Batches(stock(raw_iterator=iter(raw)), taken)


@_NEMO.around(f"{_WORKER}:megatron_forward_backward")
def _run(
    stock: Call, model: Any, data_iterator: _Batches, forward_only: bool, use_router_replay: bool
) -> Any:
    # Such a scoring pass is the reference model's or a teacher's, or has nothing to replay.
    alone = forward_only and not use_router_replay
    session = None if alone else session_of(_NEMO, [model], "R3" if use_router_replay else None)
    if session is None:
        return stock(use_router_replay=False)
    if not forward_only:
        config, scheduler = _setups[model]  # which counts samples, and is part of a checkpoint
        session.moe.step_number = scheduler.num_steps // config["train_global_batch_size"] + 1
        _trained[:] = [session]
    batches = data_iterator.samples()
    with session.around_schedules(_TRAIN, functools.partial(session.run, batches=batches)):
        return stock(use_router_replay=False)


@_NEMO.around("nemo_rl.algorithms.loss.loss_functions:ClippedPGLossFn.__call__", seldom)
def _loss(stock: Call, self: Any, next_token_logprobs: Any, data: Any) -> Any:
    own = next_token_logprobs if self.force_on_policy_ratio else data["prev_logprobs"][:, 1:]
    engine = data["generation_logprobs"][:, 1:]
    mask = data["token_mask"][:, 1:] * data["sample_mask"][:, None]
    dropped = (own == 0) & (engine < -0.05)  # NeMo-RL's mark for a token that its own top-p drops
    compare_logprobs(own, engine, mask * ~dropped)
    return stock()


@_NEMO.around(f"{_WORKER}:get_moe_metrics", seldom)
def _log(stock: Call) -> dict[str, Any]:
    """The algorithms put `moe/` in front of these."""
    ours = _trained.pop().take_metrics() if _trained else {}
    return stock() | {key.removeprefix("moe/"): value for key, value in ours.items()}
