"""What slime and its fork miles have in common: the flags, the batches and the actor's passes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from megatron_moe_ext.integrations.policy import MicroBatch, Policy, policy_of, take_over
from megatron_moe_ext.integrations.trainer import Call, Trainer

_ROUTES = "rollout_routed_experts"
_FIELDS = ["tokens", "response_lengths", "sample_indices", "max_seq_lens", _ROUTES]
_REMEDIES = {
    "R3": f"--use-rollout-routing-replay needs a rollout function that sets Sample.{_ROUTES}.",
    "R2": "--use-routing-replay needs the scoring pass, which --use-rollout-logprobs skips.",
}


def mode_of(args: Any) -> str | None:
    return "R3" if args.use_rollout_routing_replay else "R2" if args.use_routing_replay else None


def _token_index(args: Any, lengths: list[int], widths: list[int] | None) -> Any:
    """`--allgather-cp` gives each CP rank one slice, which nothing in the batch tells."""
    import numpy as np
    from megatron.core import parallel_state

    from megatron_moe_ext.compat.layouts import index_from_mask

    size, rank = args.context_parallel_size, parallel_state.get_context_parallel_rank()
    if getattr(args, "qkv_format", "thd") == "bshd" and widths:
        mask = np.arange(widths[0]) < np.array(lengths)[:, None]
    else:
        unit = size * args.tensor_model_parallel_size * args.data_pad_size_multiplier
        mask = np.arange(math.ceil(sum(lengths) / unit) * unit) < sum(lengths)
    return index_from_mask(mask, cp_size=size, cp_rank=rank, contiguous_cp=True)


def _describer(args: Any) -> Callable[[dict[str, Any]], list[MicroBatch]]:
    def describe(arguments: dict[str, Any]) -> list[MicroBatch]:
        iterator, batches = arguments["data_iterator"][0], []
        # Scoring and training share the iterator, and it lives as long as its rollout.
        recordings = vars(iterator).setdefault("moe_ext_recordings", {})
        ahead = copy.copy(iterator)
        for _ in range(arguments["num_microbatches"]):
            recorded = recordings.setdefault(ahead.offset, {})
            found = ahead.get_next(_FIELDS)
            lengths = [len(tokens) for tokens in found["tokens"]]
            responses = zip(lengths, found["response_lengths"], strict=True)
            indices = found["sample_indices"] or [None]  # a rollout function may leave them out
            batch = MicroBatch.of(
                lengths,
                found[_ROUTES] if mode_of(args) == "R3" else None,
                prompt_lengths=[length - int(response) for length, response in responses],
                names=None if None in indices else [f"sample {i}" for i in indices],
                recorded=recorded,
            )
            if args.allgather_cp and args.context_parallel_size > 1:
                batch.token_index = _token_index(args, lengths, found["max_seq_lens"])
            batches.append(batch)
        return batches

    return describe


def cover(name: str, commit: str) -> Trainer:
    """Hook the trainer whose package has this name. The caller turns its own replay off."""
    trainer = Trainer(name, f"at commit {commit}", _REMEDIES)
    module, actor = (f"{name}.backends.megatron_utils.{part}" for part in ("model", "actor"))
    take_over(trainer, module)

    def find(args: Any, model: Sequence[Any]) -> Policy | None:
        return policy_of(trainer, model, mode_of(args)) if model[0].role == "actor" else None

    @trainer.around(f"{actor}:forward_only")
    def score(stock: Call, args: Any, model: Sequence[Any], store_prefix: str) -> Any:
        # The reference and the teacher are other weights in the actor's modules.
        if store_prefix or (policy := find(args, model)) is None:
            return stock()
        with policy.steering(module, _describer(args), scoring=True):
            return stock()

    @trainer.around(f"{actor}:train")
    def train(stock: Call, rollout_id: int, model: Sequence[Any], num_microbatches: Any) -> Any:
        from megatron.training import get_args

        if policy := find(get_args(), model):
            # The trainer's number falls when a rollout has fewer steps, as if it had resumed.
            policy.moe.step_number = max(policy.moe.step_number, rollout_id * len(num_microbatches))
        return stock()

    @trainer.around(f"{module}:train_one_step")
    def train_one_step(stock: Call, args: Any, model: Sequence[Any]) -> Any:
        if (policy := find(args, model)) is None:
            return stock()
        with policy.steering(module, _describer(args)):
            losses, *rest = stock()
        return losses | policy.take_metrics(), *rest

    return trainer
