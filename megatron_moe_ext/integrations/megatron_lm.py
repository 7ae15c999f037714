"""Megatron-LM's training loop, as `pretrain_gpt.py` runs it. `moe-ext run` loads it."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Sequence
from typing import Any

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.session import (
    Session,
    session_of,
)
from megatron_moe_ext.integrations.trainer import Call, Trainer, seldom

_MEGATRON = Trainer.registered("megatron_lm")
_MODULE = "megatron.training.training"
_trained: list[Session] = []

_MEGATRON.on(_MODULE, lambda _: ext.apply_patches())


def _in_its_loop() -> bool:
    """Other trainers import its module too, and have loops of their own."""
    return any(frame.f_globals["__name__"] == _MODULE for frame, _ in traceback.walk_stack(None))


@_MEGATRON.around(f"{_MODULE}:train_step", _in_its_loop)
def _train(stock: Call, model: Sequence[Any], forward_backward_func: Call) -> Any:
    from megatron.training import get_args

    if (session := session_of(_MEGATRON, model, None)) is None:
        return stock()
    _trained[:] = [session]
    session.moe.step_number = get_args().curr_iteration + 1  # as its log numbers them
    return stock(forward_backward_func=functools.partial(session.run, forward_backward_func, []))


@_MEGATRON.around(f"{_MODULE}:training_log", seldom)
def _log(stock: Call, iteration: int) -> Any:
    from megatron.training import get_args, get_tensorboard_writer, get_wandb_writer

    if _trained and iteration % get_args().tensorboard_log_interval == 0:
        metrics = _trained[0].take_metrics()
        if board := get_tensorboard_writer():
            for key, value in metrics.items():
                board.add_scalar(key, value, iteration)
        if wandb := get_wandb_writer():
            wandb.log(metrics, iteration)
    return stock()
