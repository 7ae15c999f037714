"""ms-swift's Megatron trainers. Run this module to print the path for `--external_plugins`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.session import (
    Session,
    compare_logprobs,
    sample,
    session_of,
    take_over,
    with_routes,
)
from megatron_moe_ext.integrations.trainer import Call, Trainer, on_last_stage, seldom

_SWIFT = Trainer.registered("swift")
_BASE, _GRPO = "swift.megatron.trainers.base", "swift.megatron.trainers.grpo_trainer"
_ROUTES = "routed_experts"
# Not this file: ms-swift puts a plugin's folder on the path, where this one hides `swift`.
_PLUGIN = Path(__file__).with_name("startup") / "swift_plugin.py"
# The trainer marks the policy's scoring pass by setting an action on every RouterReplay. This one
# hears it on any pipeline stage.
_listeners: list[Any] = []
_grpo: list[bool] = []  # whether the trainer that has started is GRPO's

take_over(_SWIFT, _BASE)
_SWIFT.on(f"{_GRPO}:RouterReplay", lambda kind: _listeners.append(kind()))


@_SWIFT.around("swift.arguments.base_args.base_args:BaseArguments.save_args", seldom)
def _save(stock: Call, self: Any) -> None:
    """Whoever loads a checkpoint imports the plugins that it lists, on any machine."""
    self.external_plugins = [path for path in self.external_plugins if Path(path) != _PLUGIN]
    stock()


def _is_grpo(args: Any) -> bool:
    return getattr(args, "rlhf_type", None) == "grpo"


def _in_grpo() -> bool:
    return any(_grpo)


def _session(trainer: Any) -> Session | None:
    mode = trainer.args.router_replay_mode
    return session_of(_SWIFT, trainer.wrapped_models, None if mode == "disabled" else mode)


@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.__init__")
def _start(stock: Call, self: Any, args: Any, template: Any) -> None:
    _grpo[:] = [grpo := _is_grpo(args)]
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


@_SWIFT.around("swift.rl_core.data:OnPolicySample.apply_rollout_output", seldom)
def _keep_tokens(stock: Call, self: Any, rollout_output: Any) -> None:
    """The trainer encodes the messages again, which may give other tokens than the engine had."""
    stock()
    reply = rollout_output.response
    prompt, generated = reply.prompt_token_ids, reply.choices[0].token_ids
    self.moe_ext_tokens = [*prompt, *generated] if prompt and generated else []


@dataclass
class _Samples:
    """A batch carries this in place of a padded copy of the routes on the device."""

    items: list[ext.Sample]


@_SWIFT.around(f"{_GRPO}:collate_to_grpo_micro_batch", _in_grpo)
def _collate(stock: Call, samples: list[Any], router_replay_mode: str) -> Any:
    # Under CP, collation pads these in place.
    encoded = [(list(item.encoded["input_ids"]), list(item.encoded["labels"])) for item in samples]
    inputs, rest = stock(samples=[replace(item, routed_experts=None) for item in samples])
    inputs[_ROUTES] = _Samples([])
    for item, (tokens, labels), length in zip(samples, encoded, inputs["seq_lens"], strict=True):
        ids = item.routed_experts if router_replay_mode == "R3" else None
        prompt = next((i for i, label in enumerate(labels) if label != -100), length)
        facts = dict(prompt_length=prompt, name=item.request_id)
        if ids is not None and len(engine := getattr(item, "moe_ext_tokens", [])) >= length:
            ids = sample(engine[:length], ids, name=item.request_id).routes
        inputs[_ROUTES].items.append(sample(tokens[:length], ids, **facts))
    return inputs, rest


def _described(batch: dict[str, Any]) -> list[ext.Sample]:
    if not isinstance(samples := batch.get(_ROUTES), _Samples):
        raise _SWIFT.moved(f"a batch did not come from {_GRPO}.collate_to_grpo_micro_batch")
    return samples.items


def _for_model(batch: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield {key: value for key, value in batch.items() if key != _ROUTES}


def _silence() -> bool:
    """Idle ms-swift's own replay. Returns whether the trainer had asked for it."""
    asked = any(listener.router_replay_action is not None for listener in _listeners)
    for listener in _listeners:
        listener.clear_global_router_replay_action()
    return asked


@_SWIFT.around(f"{_GRPO}:MegatronGRPOTrainer.compute_per_token_logps", _in_grpo)
def _score(stock: Call, self: Any, data_iterator: Any) -> Any:
    session, batch = _session(self), next(data_iterator)
    if not _silence() or session is None:  # the reference model, a teacher, or replay is off
        return stock(data_iterator=_for_model(batch))
    with session.step([samples := _described(batch)], scoring=True) as report:
        logprobs, _ = stock(data_iterator=_for_model(batch))
    for recorded in report.recorded:
        samples = with_routes(samples, recorded)
    return logprobs, _Samples(samples)  # the trainer keeps it in the batch, as its routes


@_SWIFT.around(f"{_GRPO}:MegatronGRPOTrainer.forward_step", _in_grpo)
def _forward(stock: Call, data_iterator: Any) -> Any:
    _silence()
    return stock(data_iterator=_for_model(next(data_iterator)))


@_SWIFT.around(f"{_GRPO}:MegatronGRPOTrainer.loss_func", lambda: _in_grpo() and on_last_stage())
def _loss(stock: Call, self: Any, data: dict[str, Any]) -> Any:
    batch, cut = data["grpo_batch"], self.args.top_p < 1 or (self.args.top_k or 0) > 0
    if (engine := batch.rollout_per_token_logps) is not None:
        compare_logprobs(batch.old_per_token_logps, engine, batch.completion_mask, truncated=cut)
    return stock()


@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.evaluate", seldom)
@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.train_step")
def _run(stock: Call, self: Any) -> Any:
    if (session := _session(self)) is None:
        return stock()

    def run(schedule: Call, **arguments: Any) -> Any:
        batches = []
        if _is_grpo(self.args):
            batches = [
                next(arguments["data_iterator"]) for _ in range(arguments["num_microbatches"])
            ]
            arguments["data_iterator"] = iter(batches)
        return session.run(schedule, list(map(_described, batches)), **arguments)

    session.moe.step_number = self.state.iteration + 1
    with session.around_schedules(_BASE, run):
        return stock()


@_SWIFT.around(f"{_BASE}:BaseMegatronTrainer.on_log", seldom)
def _log(stock: Call, self: Any, logs: dict[str, Any], prefix: str) -> None:
    if not prefix and (session := _session(self)):  # an evaluation may fall between two logs
        logs.update(session.take_metrics())
    stock()


if __name__ == "__main__":
    print(_PLUGIN)
