"""Puts the plugin into Megatron-SWIFT, in place of the routing replay of its GRPO trainer.

    megatron rlhf --rlhf_type grpo --external_plugins patches/swift_hook.py ...

`--router_replay_mode` still selects R2 or R3. Written against ms-swift 4.6.0.
"""

from collections.abc import Callable, Iterator
from typing import Any

import wrapt

import megatron_moe_ext as ext

_ROUTES = "routed_experts"


def _handle(trainer: Any) -> ext.MoeHandle:
    """Collective the first time, which is in a scoring pass and so outside the schedule."""
    if not hasattr(trainer, "wrapped_models"):
        raise ext.MoeExtError("swift_hook does not serve ms-swift's Ray pipeline. Leave it out.")
    if trainer.template.padding_side != "right":
        raise ext.MoeExtError(
            "With --padding_side left, ms-swift shifts routes against their tokens. Use right."
        )
    wanted, config = trainer.args.cp_partition_mode, trainer.config
    known = getattr(config, "cp_partition_mode", "zigzag")
    if config.context_parallel_size > 1 and wanted != known:
        raise ext.MoeExtError(
            f"The batch is cut {wanted} for CP, but this Megatron model takes it as {known}. "
            f"Set --cp_partition_mode {known}."
        )
    return ext.attach(trainer.wrapped_models)


def _routes(trainer: Any, batch: dict[str, Any]) -> list[ext.Routes]:
    """One `Routes` per sample, from the collator's padded `[b, s, layers, topk]`."""
    ids, lengths = batch.get(_ROUTES), batch["seq_lens"]
    if ids is None:
        raise ext.MoeExtError(
            f"router_replay_mode is R3, but the batch has no {_ROUTES}. Start the rollout engine "
            "with enable_return_routed_experts."
        )
    rows = ids = ids.cpu()
    if trainer.args.padding_free:
        positions = batch["text_position_ids" if "text_position_ids" in batch else "position_ids"]
        starts = (positions.flatten() == 0).nonzero().flatten().tolist()
        rows = ids[0].tensor_split(starts[1:])  # fake sequences may follow the samples
    return [ext.Routes(rows[i][:length], num_tokens=length) for i, length in enumerate(lengths)]


def _without_routes(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield {key: value for key, value in batch.items() if key != _ROUTES}


@wrapt.when_imported("swift.megatron.trainers.grpo_trainer")
def _install_replay(module: Any) -> None:
    # The trainer marks the one scoring pass to record or replay by setting an action on every
    # RouterReplay. This one hears it on any pipeline stage. Clearing it idles ms-swift's replay.
    replay, listener = module.RouterReplay, module.RouterReplay()

    def score(trainer: Any, stock: Callable[..., Any], model: Any, batches: Any, **kw: Any) -> Any:
        moe, action, batch = _handle(trainer), listener.router_replay_action, next(batches)
        replay.clear_global_router_replay_action()
        if action is None:  # the reference model, a teacher, or replay is off
            return stock(model, _without_routes(batch), **kw)
        routes = None if action == module.RouterReplayAction.RECORD else _routes(trainer, batch)
        with moe.replay(routes) if routes else moe.record(batch["seq_lens"]) as recorded:
            logprobs, _ = stock(model, _without_routes(batch), **kw)
        return logprobs, routes or recorded  # the trainer stores these in the batch

    def forward_step(trainer: Any, stock: Callable[..., Any], batches: Any, model: Any) -> Any:
        moe, batch = _handle(trainer), next(batches)
        replay.clear_global_router_replay_action()
        replays = trainer.enable_routing_replay
        with moe.replay(batch.get(_ROUTES)) if replays else moe.live(batch["seq_lens"]):
            return stock(_without_routes(batch), model)

    def on_log(trainer: Any, stock: Callable[..., Any], logs: Any, prefix: str = "") -> Any:
        if not prefix and (report := _handle(trainer).last_report):
            logs.update(report.metrics())
        return stock(logs, prefix)

    def wrap(name: str, wrapper: Callable[..., Any]) -> None:
        @wrapt.patch_function_wrapper(module.MegatronGRPOTrainer, name)
        def call(stock: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
            if getattr(trainer, "config", None) and not trainer.config.num_moe_experts:
                return stock(*args, **kwargs)
            return wrapper(trainer, stock, *args, **kwargs)

    wrap("compute_per_token_logps", score)
    wrap("forward_step", forward_step)
    wrap("on_log", on_log)


# ms-swift imports this file in its data and rollout workers too, which need no Megatron.
@wrapt.when_imported("swift.megatron.trainers.base")
def _install_plugin(module: Any) -> None:
    ext.apply_patches()
