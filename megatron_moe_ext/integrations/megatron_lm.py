"""Megatron-LM's training loop, as `pretrain_gpt.py` runs it. `moe-ext run` loads it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.policy import Policy, policy_of
from megatron_moe_ext.integrations.trainer import Call, Trainer

_MEGATRON = Trainer("Megatron-LM", "0.16 to 0.21", {})
_MODULE = "megatron.training.training"
# With no replay they would read as perfect agreement and as all routes missing.
_OF_REPLAY = ("moe/agreement", "moe/fallback_fraction")
_trained: list[Policy] = []

_MEGATRON.on(_MODULE, lambda _: ext.apply_patches())


@_MEGATRON.around(f"{_MODULE}:train_step")
def _train(stock: Call, model: Sequence[Any], forward_backward_func: Call) -> Any:
    from megatron.training import get_args

    if (policy := policy_of(_MEGATRON, model, None)) is None:
        return stock()
    _trained[:] = [policy]
    policy.moe.step_number = get_args().curr_iteration + 1  # as its log numbers them
    return stock(forward_backward_func=functools.partial(policy.run, forward_backward_func))


@_MEGATRON.around(f"{_MODULE}:training_log")
def _log(stock: Call, iteration: int) -> Any:
    from megatron.training import get_args, get_tensorboard_writer, get_wandb_writer

    if _trained and iteration % get_args().tensorboard_log_interval == 0:
        metrics = _trained[0].take_metrics()
        if not metrics.get("moe/replayed_fraction"):  # unless the script's forward_step replays
            metrics = {key: metrics[key] for key in metrics if not key.startswith(_OF_REPLAY)}
        if board := get_tensorboard_writer():
            for key, value in metrics.items():
                board.add_scalar(key, value, iteration)
        if wandb := get_wandb_writer():
            wandb.log(metrics, iteration)
    return stock()
