"""What slime and its fork miles have in common: the flags, the batches and the actor's passes."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.session import (
    MicroBatches,
    Session,
    compare_logprobs,
    sample,
    session_of,
    take_over,
    with_routes,
)
from megatron_moe_ext.integrations.trainer import Call, Trainer, on_last_stage, seldom

_ROUTES = "rollout_routed_experts"
_FIELDS = ["tokens", "response_lengths", "sample_indices", "max_seq_lens", _ROUTES]


def mode_of(args: Any) -> str | None:
    return "R3" if args.use_rollout_routing_replay else "R2" if args.use_routing_replay else None


def _token_index(args: Any, fields: dict[str, Any]) -> Any:
    """`--allgather-cp` gives each CP rank one slice, which nothing in the batch tells."""
    import numpy as np
    from megatron.core import parallel_state

    from megatron_moe_ext.compat.layouts import index_from_mask

    lengths, widths = [len(tokens) for tokens in fields["tokens"]], fields["max_seq_lens"]
    size, rank = args.context_parallel_size, parallel_state.get_context_parallel_rank()
    if getattr(args, "qkv_format", "thd") == "bshd" and widths:
        mask = np.arange(widths[0]) < np.array(lengths)[:, None]
    else:
        unit = size * args.tensor_model_parallel_size * args.data_pad_size_multiplier
        mask = np.arange(math.ceil(sum(lengths) / unit) * unit) < sum(lengths)
    return index_from_mask(mask, cp_size=size, cp_rank=rank, contiguous_cp=True)


def _runner(session: Session, args: Any, scoring: bool) -> Call:
    def run(schedule: Call, **arguments: Any) -> Any:
        iterator = arguments["data_iterator"][0]
        # Scoring and training share the iterator, and it lives as long as its rollout.
        known = vars(iterator).setdefault("moe_ext_samples", {})
        ahead, found, indices = copy.copy(iterator), {}, None
        for _ in range(arguments["num_microbatches"]):
            offset = ahead.offset
            found[offset] = ahead.get_next(_FIELDS)
        if scoring or not found.keys() <= known.keys():
            known.update(zip(found, _samples(list(found.values()), session.mode), strict=True))
        if args.allgather_cp and args.context_parallel_size > 1:
            indices = [_token_index(args, fields) for fields in found.values()]
        result = session.run(schedule, [known[key] for key in found], scoring, indices, **arguments)
        for key, routes in zip(found, session.recorded(), strict=False):
            known[key] = with_routes(known[key], routes)
        return result

    return run


def _samples(micro_batches: list[dict[str, Any]], mode: str | None) -> MicroBatches:
    import torch

    # The tokens are on the device, so fetch them at once and before it has work.
    parts = [tokens for fields in micro_batches for tokens in fields["tokens"]]
    on_host = iter(torch.cat(parts).cpu().split([len(tokens) for tokens in parts]))

    def one(ids: Any, response: int, index: int | None) -> ext.Sample:
        tokens, name = next(on_host), "" if index is None else f"sample {index}"
        return sample(
            tokens,
            ids if mode == "R3" else None,
            prompt_length=len(tokens) - int(response),
            name=name,
        )

    keys = _ROUTES, "response_lengths", "sample_indices"  # a rollout function may leave some out
    return [
        list(map(one, *(fields[key] or [None] * len(fields["tokens"]) for key in keys)))
        for fields in micro_batches
    ]


def cover(name: str, losses: str, cp_utils: str) -> Trainer:
    """Hook the trainer whose package has this name. The caller turns its own replay off.

    `losses` and `cp_utils` are the modules in it that compute log-probs and slice them for CP.
    """
    trainer = Trainer.registered(name)
    module, actor = (f"{name}.backends.megatron_utils.{part}" for part in ("model", "actor"))
    take_over(trainer, module)

    def find(args: Any, model: Sequence[Any]) -> Session | None:
        return session_of(trainer, model, mode_of(args)) if model[0].role == "actor" else None

    @trainer.around(f"{actor}:forward_only", seldom)
    def score(stock: Call, args: Any, model: Sequence[Any], store_prefix: str) -> Any:
        # The reference and the teacher are other weights in the actor's modules.
        if store_prefix or (session := find(args, model)) is None:
            return stock()
        with session.around_schedules(module, _runner(session, args, scoring=True)):
            return stock()

    @trainer.around(f"{actor}:train")
    def train(stock: Call, rollout_id: int, model: Sequence[Any], num_microbatches: Any) -> Any:
        from megatron.training import get_args

        if session := find(get_args(), model):
            # The trainer's number falls when a rollout has fewer steps, as if it had resumed.
            session.moe.step_number = max(
                session.moe.step_number, rollout_id * len(num_microbatches)
            )
        return stock()

    step = SimpleNamespace(first=True, logprobs=[])

    @trainer.around(f"{module}:train_one_step")
    def train_one_step(stock: Call, args: Any, step_id: int, model: Sequence[Any]) -> Any:
        step.first = step_id == 0
        if (session := find(args, model)) is None:
            return stock()
        with session.around_schedules(module, _runner(session, args, scoring=False)):
            losses, *rest = stock()
        return losses | session.take_metrics(), *rest

    @trainer.around(f"{name}.{losses}:get_log_probs_and_entropy", seldom)
    def keep_logprobs(stock: Call) -> Any:
        result = stock()
        found = result[1] if isinstance(result, tuple) else result
        step.logprobs = [row.detach() for row in found["log_probs"]]
        return result

    @trainer.around(f"{module}:loss_function", on_last_stage)
    def loss_function(stock: Call, args: Any, batch: Any) -> Any:
        step.logprobs = []
        result = stock()
        # With no scoring pass, only a rollout's first step has the weights from before any update.
        own = batch.get("log_probs") or (step.first and step.logprobs)
        if own and batch.get("rollout_log_probs"):
            masks = _masks(args, batch, sys.modules[f"{name}.{cp_utils}"].slice_log_prob_with_cp)
            # slime replays the kept tokens of top-p itself.
            followed = args.rollout_top_p < 1 and batch.get("rollout_top_p_token_ids") is not None
            cut = (args.rollout_top_p < 1 or args.rollout_top_k > 0) and not followed
            compare_logprobs(own, batch["rollout_log_probs"], masks, truncated=cut)
        return result

    return trainer


def _masks(args: Any, batch: Any, cut: Call) -> list[Any]:
    """The responses' masks, sliced for CP as their log-probs are."""
    sizes = zip(batch["loss_masks"], batch["total_lengths"], batch["response_lengths"], strict=True)
    if getattr(args, "qkv_format", "thd") == "bshd":
        return [cut(*each, "bshd", batch["max_seq_lens"][0]) for each in sizes]
    return [cut(*each) for each in sizes]
