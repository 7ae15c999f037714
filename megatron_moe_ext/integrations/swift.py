"""ms-swift's Megatron trainers. Run this module to print the path for `--external_plugins`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from megatron_moe_ext.integrations.policy import MicroBatch, Policy, policy_of, take_over
from megatron_moe_ext.integrations.trainer import Call, Trainer

_SWIFT = Trainer(
    "ms-swift",
    "4.6.0",
    {
        "R3": "--router_replay_mode R3 needs a vLLM that runs with enable_return_routed_experts.",
        "R2": "--router_replay_mode R2 needs the scoring pass of ms-swift's own GRPO trainer.",
    },
)
_BASE, _GRPO = "swift.megatron.trainers.base", "swift.megatron.trainers.grpo_trainer"
_ROUTES = "routed_experts"
# The trainer marks the policy's scoring pass by setting an action on every RouterReplay. This one
# hears it on any pipeline stage.
_listeners: list[Any] = []

take_over(_SWIFT, _BASE)
_SWIFT.on(f"{_GRPO}:RouterReplay", lambda kind: _listeners.append(kind()))


def _is_grpo(args: Any) -> bool:
    return getattr(args, "rlhf_type", None) == "grpo"


def _policy(trainer: Any) -> Policy | None:
    if not hasattr(trainer, "wrapped_models"):
        raise _SWIFT.refuse("Ray pipeline", "it scores in workers of its own", "Use megatron rlhf")
    mode = trainer.args.router_replay_mode
    return policy_of(_SWIFT, trainer.wrapped_models, None if mode == "disabled" else mode)


@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.__init__")
def _start(stock: Call, self: Any, args: Any, template: Any) -> None:
    if not _is_grpo(args):
        if args.router_replay_mode != "disabled":
            raise _SWIFT.refuse("--router_replay_mode", "only GRPO has routes to replay")
        return stock()
    if template.padding_side != "right":
        raise _SWIFT.refuse("--padding_side left", "it shifts the routes", "Pad on the right")
    if args.mlp_padding_free and not args.padding_free and args.micro_batch_size > 1:
        reason = "it regroups the tokens inside each layer"
        raise _SWIFT.refuse("--mlp_padding_free", reason, "Use --padding_free true in its place")
    stock()
    known = getattr(self.config, "cp_partition_mode", "zigzag")
    if self.config.context_parallel_size > 1 and args.cp_partition_mode != known:
        setting = f"--cp_partition_mode {args.cp_partition_mode}"
        raise _SWIFT.refuse(setting, f"this Megatron takes the batch as {known}", f"Set {known}")
    # This spares each layer the host sync of ms-swift's own replay.
    self.config.moe_enable_routing_replay = False


def _split(trainer: Any, batch: dict[str, Any]) -> tuple[MicroBatch, dict[str, Any]]:
    """The batch's routes, and the rest of it. The collator's are `[b, s, layers, topk]`."""
    rest = dict(batch)
    ids, lengths = rest.pop(_ROUTES, None), list(batch["seq_lens"])
    if isinstance(ids, MicroBatch):
        return ids, rest
    if ids is not None:
        rows = ids = ids.cpu()
        if trainer.args.padding_free:
            positions = batch[
                "text_position_ids" if "text_position_ids" in batch else "position_ids"
            ]
            starts = (positions.flatten() == 0).nonzero().flatten().tolist()
            rows = ids[0].tensor_split(starts[1:])  # fake sequences may follow the samples
        ids = [rows[i][:length] for i, length in enumerate(lengths)]
    return MicroBatch.of(lengths, ids), rest


def _silence() -> bool:
    """Idle ms-swift's own replay. Returns whether the trainer had asked for it."""
    asked = any(listener.router_replay_action is not None for listener in _listeners)
    for listener in _listeners:
        listener.clear_global_router_replay_action()
    return asked


@_SWIFT.around(f"{_GRPO}:MegatronGRPOTrainer.compute_per_token_logps")
def _score(stock: Call, self: Any, data_iterator: Any) -> Any:
    policy, batch = _policy(self), next(data_iterator)
    if not _silence() or policy is None:  # the reference model, a teacher, or replay is off
        return stock(data_iterator=iter([{k: v for k, v in batch.items() if k != _ROUTES}]))
    micro_batch, rest = _split(self, batch)
    with policy.routing(micro_batch, self.wrapped_models[0], scoring=True):
        logprobs, _ = stock(data_iterator=iter([rest]))
    return logprobs, micro_batch  # the trainer keeps it in the batch, as its routes


@_SWIFT.around(f"{_GRPO}:MegatronGRPOTrainer.forward_step")
def _forward(stock: Call, self: Any) -> Any:
    _policy(self)  # the Ray pipeline calls nothing else of the trainer
    return stock()


@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.evaluate")
@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.train_step")
def _run(stock: Call, self: Any) -> Any:
    if (policy := _policy(self)) is None:
        return stock()

    def describe(arguments: dict[str, Any]) -> list[MicroBatch]:
        _silence()
        batches = itertools.islice(arguments["data_iterator"], arguments["num_microbatches"])
        described, rests = zip(*(_split(self, batch) for batch in batches), strict=True)
        arguments["data_iterator"] = iter(rests)
        return list(described)

    policy.moe.step_number = self.state.iteration + 1
    with policy.steering(_BASE, describe if _is_grpo(self.args) else None):
        return stock()


@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer._log_callback")
def _log(stock: Call, self: Any, logs: dict[str, Any]) -> None:
    stock()
    if policy := _policy(self):
        logs.update(policy.take_metrics())


if __name__ == "__main__":
    # Not this file: ms-swift puts a plugin's folder on the path, where this one hides `swift`.
    print(Path(__file__).with_name("startup") / "swift_plugin.py")
