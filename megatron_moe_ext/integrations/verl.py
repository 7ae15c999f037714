"""verl. `VERL_USE_EXTERNAL_MODULES=megatron_moe_ext.integrations.verl` loads it."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.policy import MicroBatch, policy_of, take_over
from megatron_moe_ext.integrations.trainer import Call, Trainer

_VERL = Trainer(
    "verl",
    "0.9.1",
    {
        "R3": "Set actor_rollout_ref.rollout.enable_rollout_routing_replay=True.",
        "R2": "Let compute_log_prob run first: turn off algorithm.rollout_correction.bypass_mode.",
    },
)
_MODULE = "verl.workers.engine.megatron.transformer_impl"
_ENGINE = f"{_MODULE}:MegatronEngine"
_FLAG, _ROUTES = "enable_routing_replay", "routed_experts"
# Each sample's place in the batch. It follows the sample into its micro-batch.
_PLACE = "moe_ext_place"

take_over(_VERL, _MODULE)


@_VERL.around(f"{_ENGINE}.__init__")
def _start(stock: Call, self: Any, engine_config: Any) -> None:
    if engine_config.dynamic_context_parallel:
        raise _VERL.refuse("dynamic_context_parallel", "it regroups the ranks for each micro-batch")
    stock()
    # The model is then built without verl's replay objects and its host sync in each layer.
    self.enable_routing_replay = False
    self.moe_ext_step = 1
    self.moe_ext_alone = self.model_config.model_type == "value_model"


@_VERL.around(f"{_ENGINE}.load_checkpoint")
def _resume(stock: Call, self: Any, local_path: str | None) -> Any:
    # The driver keeps the step to itself, and reads it from the same name.
    if steps := re.findall(r"global_step_(\d+)", str(local_path)):
        self.moe_ext_step = int(steps[-1]) + 1
    return stock()


@_VERL.around(f"{_ENGINE}.lr_scheduler_step")
def _end_step(stock: Call, self: Any) -> Any:
    """verl calls it after a step's last mini-batch."""
    self.moe_ext_step += 1
    return stock()


@_VERL.around(f"{_ENGINE}.disable_adapter")
@contextmanager
def _as_reference(stock: Call, self: Any) -> Iterator[None]:
    """With LoRA, the reference model is the actor without its adapter."""
    before, self.moe_ext_alone = self.moe_ext_alone, True
    try:
        with stock():
            yield
    finally:
        self.moe_ext_alone = before


@_VERL.around(f"{_ENGINE}.forward_backward_batch")
def _run(stock: Call, self: Any, data: Any, forward_only: bool) -> Any:
    import torch
    from verl.utils import tensordict_utils

    asked = tensordict_utils.get_non_tensor_data(data, _FLAG, default=False)
    mode = self.engine_config.router_replay.mode
    # Without the flag, a scoring pass is the reference model's, or has nothing to replay.
    alone = self.moe_ext_alone or (forward_only and not asked)
    ids, data = data.get(_ROUTES, None), data.exclude(_FLAG, _ROUTES)
    policy = None if alone else policy_of(_VERL, self.module, None if mode == "disabled" else mode)
    if policy is None:
        return stock(data=data)
    if ids is not None and not ids.is_nested:
        raise _VERL.moved(f"{_ROUTES} is no longer a jagged tensor")
    # The routes stay on the host: replay sends only this rank's part to the device.
    samples = None if ids is None else ids.unbind()
    known = _about_samples(data)
    data[_PLACE] = torch.arange(len(data))
    places: list[int] = []
    batches: list[MicroBatch] = []

    def describe(arguments: dict[str, Any]) -> list[MicroBatch]:
        source = arguments["data_iterator"]
        for part in copy.copy(source[0] if isinstance(source, list) else source):
            mine, lengths = part[_PLACE].tolist(), part["input_ids"].offsets().diff().tolist()
            places.extend(mine)
            more = {key: [values[i] for i in mine] for key, values in known.items()}
            batches.append(MicroBatch.of(lengths, samples and [samples[i] for i in mine], **more))
        return batches

    policy.moe.step_number = self.moe_ext_step
    with policy.steering(_MODULE, describe, scoring=forward_only):
        output = stock(data=data)
    metrics = policy.take_metrics()
    # Only the last pipeline stage has output, but every stage takes part in the gather.
    recorded = _gathered(policy.moe, batches, places) if batches[0].recorded else None
    if output:
        output["metrics"].update((key, [value]) for key, value in metrics.items())
        if recorded is not None:
            output["model_output"][_ROUTES] = recorded
    return output


def _about_samples(data: Any) -> dict[str, list[Any]]:
    """What the diagnosis can use. A supervised batch has none of it."""
    from verl.utils import tensordict_utils

    known = {}
    if (prompts := data.get("prompts", None)) is not None:
        if prompts.is_nested:
            lengths = prompts.offsets().diff()
        else:  # padded on the left
            lengths = data["attention_mask"][:, : prompts.shape[1]].sum(1)
        known["prompt_lengths"] = lengths.tolist()
    if isinstance(names := tensordict_utils.get(data, "uid"), list):
        known["names"] = [str(name) for name in names]
    return known


def _gathered(moe: ext.MoeHandle, batches: list[MicroBatch], places: list[int]) -> Any:
    """Jagged `[batch, tokens, MoE layers, topk]`, in the batch's own order."""
    import torch

    by_chunk = [[r for b in batches for r in b.recorded[chunk]] for chunk in batches[0].recorded]
    found = dict(zip(places, moe.gather(*by_chunk), strict=True))
    parts = [torch.tensor(found[place].expert_ids) for place in sorted(found)]
    return torch.nested.as_nested_tensor(parts, layout=torch.jagged)
