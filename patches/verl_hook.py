"""Puts the plugin into verl's Megatron engine, in place of verl's own routing replay.

    PYTHONPATH=patches VERL_USE_EXTERNAL_MODULES=verl_hook python -m verl.trainer.main_ppo ...

verl's `router_replay.mode` still selects R2 or R3. Written against verl 0.9.1.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt

import megatron_moe_ext as ext

_FLAG, _ROUTES = "enable_routing_replay", "routed_experts"
# Each sample's place in the batch. It follows the sample into its micro-batch.
_PLACE = "moe_ext_place"


def _init(init: Callable[..., None], engine: Any, args: Any, kwargs: Any) -> None:
    settings = kwargs["engine_config"] if "engine_config" in kwargs else args[1]
    if settings.dynamic_context_parallel:
        raise ext.MoeExtError(
            "verl_hook does not serve dynamic_context_parallel, which regroups the ranks for each "
            "micro-batch. Turn it off, or leave the hook out."
        )
    ext.apply_patches()
    init(*args, **kwargs)
    # The model is then built without verl's replay objects and its host sync in each layer.
    engine.enable_routing_replay = False


def _routes(batch: Any, lengths: list[int]) -> list[ext.Routes]:
    ids = batch.get(_ROUTES, None)
    if ids is None or not ids.is_nested:
        raise ext.MoeExtError(
            f"Routing replay is on, but the batch has no jagged {_ROUTES}. For R3, set "
            "rollout.enable_rollout_routing_replay. For R2, let compute_log_prob run first."
        )
    return [ext.Routes(part, num_tokens=n) for part, n in zip(ids.unbind(), lengths, strict=True)]


def _jagged(moe: ext.MoeHandle, recordings: dict[Any, dict[int, ext.Routes]]) -> torch.Tensor:
    """`[batch, tokens, MoE layers, topk]` from each chunk's routes by place. Collective over PP."""
    by_chunk = [[found[place] for place in sorted(found)] for found in recordings.values()]
    parts = [torch.tensor(routes.expert_ids) for routes in moe.gather(*by_chunk)]
    return torch.nested.as_nested_tensor(parts, layout=torch.jagged)


def _run(
    run: Callable[..., Any], engine: Any, data: Any, loss_function: Any, forward_only: bool = False
) -> Any:
    from verl.utils import tensordict_utils

    replays = tensordict_utils.get_non_tensor_data(data, _FLAG, default=False)
    if not engine.tf_config.num_moe_experts or (forward_only and not replays):
        return run(data, loss_function, forward_only=forward_only)

    moe = ext.attach(engine.module)
    r2 = engine.engine_config.router_replay.mode == "R2"
    records = r2 and forward_only and data.get(_ROUTES, None) is None
    data = data.exclude(_FLAG)
    data[_PLACE] = torch.arange(len(data))
    recordings: dict[Any, dict[int, ext.Routes]] = {chunk: {} for chunk in engine.module}
    stock_step = engine.forward_step

    def forward_step(batches: Iterator[Any], chunk: Any, **kwargs: Any) -> Any:
        batch = next(batches)
        lengths = batch["input_ids"].offsets().diff().tolist()
        if records:
            routing = moe.record(lengths)
        else:
            routing = moe.replay(_routes(batch, lengths)) if replays else moe.live(lengths)
        with routing as recorded:
            # The routes stay on the host: replay sends only this rank's part to the device.
            result = stock_step(iter([batch.exclude(_ROUTES)]), chunk, **kwargs)
        if records:
            recordings[chunk].update(zip(batch[_PLACE].tolist(), recorded, strict=True))
        return result

    engine.forward_step = forward_step
    try:
        with moe.step() as report:
            output = run(data, loss_function, forward_only=forward_only)
    finally:
        del engine.forward_step
    # Only the last pipeline stage has output, but every stage takes part in the gather.
    if records:
        routes = _jagged(moe, recordings)
        if output:
            output["model_output"][_ROUTES] = routes
    if output and not forward_only:
        output["metrics"].update((key, [value]) for key, value in report.metrics().items())
    return output


# verl imports this file while it is still loading itself, and in processes that never train.
@wrapt.when_imported("verl.workers.engine.megatron.transformer_impl")
def _install(module: Any) -> None:
    wrapt.wrap_function_wrapper(module.MegatronEngine, "__init__", _init)
    wrapt.wrap_function_wrapper(
        module.MegatronEngine,
        "forward_backward_batch",
        lambda run, engine, args, kwargs: _run(run, engine, *args, **kwargs),
    )
