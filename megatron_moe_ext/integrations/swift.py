"""ms-swift's Megatron trainers. Run this module to print the path for `--external_plugins`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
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
# Not this file: ms-swift puts a plugin's folder on the path, where this one hides `swift`.
_PLUGIN = Path(__file__).with_name("startup") / "swift_plugin.py"
# The trainer marks the policy's scoring pass by setting an action on every RouterReplay. This one
# hears it on any pipeline stage.
_listeners: list[Any] = []

take_over(_SWIFT, _BASE)
_SWIFT.on(f"{_GRPO}:RouterReplay", lambda kind: _listeners.append(kind()))


@_SWIFT.around("swift.arguments.base_args.base_args:BaseArguments.save_args")
def _save(stock: Call, self: Any) -> None:
    """Whoever loads a checkpoint imports the plugins that it lists, on any machine."""
    self.external_plugins = [path for path in self.external_plugins if Path(path) != _PLUGIN]
    stock()


def _is_grpo(args: Any) -> bool:
    return getattr(args, "rlhf_type", None) == "grpo"


def _policy(trainer: Any) -> Policy | None:
    mode = trainer.args.router_replay_mode
    return policy_of(_SWIFT, trainer.wrapped_models, None if mode == "disabled" else mode)


@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.__init__")
def _start(stock: Call, self: Any, args: Any, template: Any) -> None:
    grpo = _is_grpo(args)
    if grpo and not hasattr(self, "_generate_and_score_completions"):
        raise _SWIFT.refuse("Ray pipeline", "it scores in workers of its own", "Use megatron rlhf")
    if not grpo and args.router_replay_mode != "disabled":
        raise _SWIFT.refuse("--router_replay_mode", "only GRPO has routes to replay")
    stock()  # which may turn padding_free off
    if not self.config.num_moe_experts:
        return
    # Other trainers stack chosen and rejected samples, even in a micro-batch of 1.
    if args.mlp_padding_free and not args.padding_free and (args.micro_batch_size > 1 or not grpo):
        reason = "it regroups the tokens inside each layer"
        raise _SWIFT.refuse("--mlp_padding_free", reason, "Use --padding_free true in its place")
    if grpo and template.padding_side != "right":
        raise _SWIFT.refuse("--padding_side left", "it shifts the routes", "Pad on the right")
    known = getattr(self.config, "cp_partition_mode", "zigzag")
    if grpo and self.config.context_parallel_size > 1 and args.cp_partition_mode != known:
        setting = f"--cp_partition_mode {args.cp_partition_mode}"
        raise _SWIFT.refuse(setting, f"this Megatron takes the batch as {known}", f"Set {known}")
    # This spares each layer the host sync of ms-swift's own replay.
    self.config.moe_enable_routing_replay = False


@_SWIFT.around(f"{_GRPO}:collate_to_grpo_micro_batch")
def _collate(stock: Call, samples: list[Any], router_replay_mode: str) -> Any:
    """The batch carries a `MicroBatch` in place of a padded copy of the routes on the device."""
    ids = [sample.routed_experts for sample in samples]
    whole = router_replay_mode == "R3" and all(part is not None for part in ids)
    prompts = [_prompt_length(sample.encoded["labels"]) for sample in samples]
    inputs, rest = stock(samples=[replace(sample, routed_experts=None) for sample in samples])
    inputs[_ROUTES] = MicroBatch.of(
        list(inputs["seq_lens"]),
        ids if whole else None,
        prompt_lengths=prompts,
        names=[sample.request_id for sample in samples],
    )
    return inputs, rest


def _prompt_length(labels: list[int]) -> int:
    return next((i for i, label in enumerate(labels) if label != -100), len(labels))


def _described(batch: dict[str, Any]) -> MicroBatch:
    if not isinstance(micro_batch := batch.get(_ROUTES), MicroBatch):
        raise _SWIFT.moved(f"a batch did not come from {_GRPO}.collate_to_grpo_micro_batch")
    return micro_batch


def _for_model(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield {key: value for key, value in batch.items() if key != _ROUTES}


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
        return stock(data_iterator=_for_model(batch))
    micro_batch = _described(batch)
    with policy.routing(micro_batch, self.wrapped_models[0], scoring=True):
        logprobs, _ = stock(data_iterator=_for_model(batch))
    return logprobs, micro_batch  # the trainer keeps it in the batch, as its routes


@_SWIFT.around(f"{_GRPO}:MegatronGRPOTrainer.forward_step")
def _forward(stock: Call, data_iterator: Any) -> Any:
    _silence()
    return stock(data_iterator=_for_model(next(data_iterator)))


@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.evaluate")
@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.train_step")
def _run(stock: Call, self: Any) -> Any:
    if (policy := _policy(self)) is None:
        return stock()

    def describe(arguments: dict[str, Any]) -> list[MicroBatch]:
        batches = [next(arguments["data_iterator"]) for _ in range(arguments["num_microbatches"])]
        arguments["data_iterator"] = iter(batches)
        return [_described(batch) for batch in batches]

    policy.moe.step_number = self.state.iteration + 1
    with policy.steering(_BASE, describe if _is_grpo(self.args) else None):
        return stock()


@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.on_log")
def _log(stock: Call, self: Any, logs: dict[str, Any], prefix: str) -> None:
    if not prefix and (policy := _policy(self)):  # an evaluation may fall between two logs
        logs.update(policy.take_metrics())
    stock()


if __name__ == "__main__":
    print(_PLUGIN)
