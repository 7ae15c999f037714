"""verl. `VERL_USE_EXTERNAL_MODULES=megatron_moe_ext.integrations.verl` loads it."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.session import (
    last_set,
    sample,
    session_of,
    take_over,
)
from megatron_moe_ext.integrations.trainer import Call, Trainer, seldom

_VERL = Trainer.registered("verl")
_MODULE = "verl.workers.engine.megatron.transformer_impl"
_ENGINE = f"{_MODULE}:MegatronEngine"
_FLAG, _ROUTES = "enable_routing_replay", "routed_experts"
# Each sample's place in the batch. It follows the sample into its micro-batch.
_PLACE = "moe_ext_place"
_worker = SimpleNamespace(truncates=False)

take_over(_VERL, _MODULE)


@_VERL.around("verl.workers.engine_workers:ActorRolloutRefWorker.__init__", seldom)
def _note_sampling(stock: Call, config: Any) -> None:
    """The engine is not told how its rollouts are sampled."""
    _worker.truncates = config.rollout.top_p < 1 or config.rollout.top_k > 0
    stock()


@_VERL.around(f"{_ENGINE}.__init__")
def _start(stock: Call, self: Any, engine_config: Any) -> None:
    if engine_config.dynamic_context_parallel:
        raise _VERL.refuse("dynamic_context_parallel", "it regroups the ranks for each micro-batch")
    stock()
    # The model is then built without verl's replay objects and its host sync in each layer.
    self.enable_routing_replay = False
    self.moe_ext_step, self.moe_ext_updated = 1, False
    self.moe_ext_alone = self.model_config.model_type == "value_model"


@_VERL.around(f"{_ENGINE}.load_checkpoint", seldom)
def _resume(stock: Call, self: Any, local_path: str | None) -> Any:
    # The driver keeps the step to itself, and reads it from the same name.
    if steps := re.findall(r"global_step_(\d+)", str(local_path)):
        self.moe_ext_step = int(steps[-1]) + 1
    return stock()


@_VERL.around(f"{_ENGINE}.lr_scheduler_step", seldom)
def _end_step(stock: Call, self: Any) -> Any:
    """verl calls it after a step's last mini-batch."""
    self.moe_ext_step, self.moe_ext_updated = self.moe_ext_step + 1, False
    return stock()


@_VERL.around(f"{_ENGINE}.disable_adapter", seldom)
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
    session = (
        None if alone else session_of(_VERL, self.module, None if mode == "disabled" else mode)
    )
    if session is None:
        return stock(data=data)
    if ids is not None and not ids.is_nested:
        raise _VERL.moved(f"{_ROUTES} is no longer a jagged tensor")
    # The routes stay on the host: replay sends only this rank's part to the device.
    samples = _samples(data, None if ids is None else ids.unbind())
    data[_PLACE] = torch.arange(len(data))
    places: list[int] = []

    def run(schedule: Call, **arguments: Any) -> Any:
        source = arguments["data_iterator"]
        parts = copy.copy(source[0] if isinstance(source, list) else source)
        groups = [part[_PLACE].tolist() for part in parts]
        places.extend(place for group in groups for place in group)
        batches = [[samples[place] for place in group] for group in groups]

        def judged(**arguments: Any) -> Any:
            outputs = schedule(**arguments)
            if not forward_only and "rollout_log_probs" in data:
                for group, batch, output in zip(groups, batches, outputs, strict=False):
                    # After an update, they would count PPO's own drift as a mismatch.
                    own = None if self.moe_ext_updated else output["model_output"].get("log_probs")
                    _compare(session.moe, data, group, batch, own)
            self.moe_ext_updated |= not forward_only
            return outputs

        return session.run(judged, batches, forward_only, **arguments)

    session.moe.step_number = self.moe_ext_step
    with session.around_schedules(_MODULE, run):
        output = stock(data=data)
    metrics, parts = session.take_metrics(), session.recorded()
    # Only the last pipeline stage has output, but every stage takes part in the gather.
    recorded = _gathered(session.moe, parts, places) if parts else None
    if output:
        output["metrics"].update((key, [value]) for key, value in metrics.items())
        if recorded is not None:
            output["model_output"][_ROUTES] = recorded
    return output


def _samples(data: Any, ids: Any) -> list[ext.Sample]:
    """A supervised batch has no prompts, responses or names."""
    from verl.utils import tensordict_utils

    tokens = data["input_ids"].cpu().unbind()
    facts: list[dict[str, Any]] = [
        {"ids": None if ids is None else ids[i]} for i in range(len(data))
    ]
    if (prompts := data.get("prompts", None)) is not None:
        if prompts.is_nested:
            lengths = prompts.offsets().diff()
        else:  # padded on the left
            lengths = data["attention_mask"][:, : prompts.shape[1]].sum(1)
        masks = data.get("response_mask", None)
        masks = [None] * len(data) if masks is None else masks.cpu().unbind()
        for known, length, mask in zip(facts, lengths.tolist(), masks, strict=True):
            known["prompt_length"] = length
            if mask is not None:
                known["last_loss"] = length + last_set(mask) if mask.any() else 0
    if isinstance(names := tensordict_utils.get(data, "uid"), list):
        for known, name in zip(facts, names, strict=True):
            known["name"] = name
    return [sample(part, **known) for part, known in zip(tokens, facts, strict=True)]


def _compare(
    moe: ext.MoeHandle, data: Any, places: list[int], samples: list[ext.Sample], current: Any
) -> None:
    """`current` holds this forward's log-probs of each sample's next tokens, or is None."""
    sizes = [len(item.token_ids) - item.prompt_length for item in samples]
    stored = "old_log_probs" if "old_log_probs" in data else "rollout_log_probs"
    old, engine, mask = (
        [data[key][place][:size] for place, size in zip(places, sizes, strict=True)]
        for key in (stored, "rollout_log_probs", "response_mask")
    )
    if all(a.equal(b) for a, b in zip(old, engine, strict=True)):  # bypass mode has no scoring pass
        if current is None:
            return
        rows = current.values().split([len(item.token_ids) for item in samples])
        old = [row[len(row) - 1 - size : -1] for row, size in zip(rows, sizes, strict=True)]
    names = [item.name or f"sample {place}" for item, place in zip(samples, places, strict=True)]
    truncated = _worker.truncates and "sampling_mask" not in data
    moe.compare_logprobs(old, engine, mask, names=names, truncated=truncated)


def _gathered(moe: ext.MoeHandle, recorded: list[list[ext.Routes]], places: list[int]) -> Any:
    """Jagged `[batch, tokens, MoE layers, topk]`, in the batch's own order."""
    import torch

    whole = moe.gather([routes for batch in recorded for routes in batch])
    found = dict(zip(places, whole, strict=True))
    parts = [torch.tensor(found[place].expert_ids) for place in sorted(found)]
    return torch.nested.as_nested_tensor(parts, layout=torch.jagged)
