"""Leaving out the combine of a full recompute, whose result backward never reads.

The routing weights are applied before the combine, so all after it is a sum into the residual. The
backward of a sum needs no values. The result is filled with NaN, so that a reader that was missed
spoils the gradient for all to see.
"""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe import fused_a2a, token_dispatcher
from torch import Tensor, nn

from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.micro_batch import OUTPUT_IS_READ, Current, MicroBatch, Part
from megatron_moe_ext.mcore.model import Chunk, Layer
from megatron_moe_ext.overrides import Overrides, beneath

# The modules that a layer runs before its combine. Any other might come after it.
_BEFORE = {
    *("input_layernorm", "self_attention", "pre_cross_attn_layernorm", "cross_attention"),
    *("pre_mlp_layernorm", "mlp", "router", "experts", "shared_experts"),
}
_skipping: list[int] = []  # the rows of the dispatcher's input, during a combine that is left out


def _runs_megatrons(owners: Sequence[object], methods: Sequence[str]) -> bool:
    found = (beneath(getattr(owner, name, None)) for owner in owners for name in methods)
    return all(method is None or internals.is_megatrons(method) for method in found)


def _only_adds(block: nn.Module, layer: nn.Module) -> bool:
    """Whether Megatron's own code takes the combine's result into the residual, and no more."""
    modules = block, layer
    children = (pair for module in modules for pair in module.named_children())
    return (
        block.mlp is layer
        and all(name in _BEFORE or isinstance(child, IdentityOp) for name, child in children)
        and not any(next(module.parameters(recurse=False), None) is not None for module in modules)
        and not any(map(internals.has_forward_hooks, modules))
        and _runs_megatrons([*modules, layer.token_dispatcher], internals.AFTER_COMBINE)
    )


class Combine(Part):
    def __init__(self, chunks: "dict[int, weakref.ref[Chunk]]") -> None:
        self._chunks = chunks
        self._last: tuple[int, Tensor, object] | None = None  # a layer, its output and its node
        self._ends: dict[int, int] = {}  # by layer, the checkpoint's node that returns its output

    def begin(self, micro_batch: MicroBatch) -> None:
        chunk = self._chunks[micro_batch.chunk_number]()
        assert chunk is not None
        # Another decoder may work on a layer's output on some ranks only, as for their images.
        stock = _runs_megatrons([chunk.decoder], internals.AROUND_LAYERS)
        for index, layer in enumerate(chunk.layers):
            block = chunk.decoder.layers[layer.place.position]
            if not (stock and hasattr(block, "mlp") and _only_adds(block, layer.module)):
                micro_batch.vetoes[index] |= OUTPUT_IS_READ

    def note(self, layer: int, output: Tensor) -> None:
        self._last = layer, output, output.grad_fn

    def before_layer(self, micro_batch: MicroBatch, position: int) -> None:
        self._settle(micro_batch)

    def finish(self, micro_batch: MicroBatch) -> None:
        self._settle(micro_batch)
        if micro_batch.tally is not None:
            micro_batch.tally.add(skipped_combines=len(self._ends))

    def _settle(self, micro_batch: MicroBatch) -> None:
        if self._last is None:
            return
        (layer, output, before), self._last = self._last, None
        # What ran without gradients has a new node by now only if a checkpoint has returned it.
        if output.grad_fn not in (None, before) and not micro_batch.vetoes[layer] & OUTPUT_IS_READ:
            self._ends[layer] = internals.node_number(output.grad_fn)

    def skips(self, layer: int) -> bool:
        node = internals.running_node() if torch.is_grad_enabled() else None
        return node is not None and self._ends.get(layer) == internals.node_number(node)


def can_skip(layer: Layer) -> bool:
    config = layer.module.config
    kind = config.moe_token_dispatcher_type
    known = kind == "alltoall" or (kind, config.moe_flex_dispatcher_backend) == ("flex", "deepep")
    known &= not getattr(config, "moe_combine_in_fp32", False)  # miles' fork weights after it
    return (
        known and config.recompute_granularity == "full" and config.expert_model_parallel_size > 1
    )


def install(overrides: Overrides, chunk: Chunk, index: int, current: Current) -> None:
    layer = chunk.layers[index]
    dispatcher = layer.module.token_dispatcher

    def run(forward: Callable[..., Any], *args: object, **kwargs: object) -> object:
        output, micro_batch = forward(*args, **kwargs), current()
        # Ranks have heard each other's vetoes only in a step.
        if micro_batch and micro_batch.step and not torch.is_grad_enabled():
            micro_batch[Combine].note(index, output[0] if isinstance(output, tuple) else output)
        return output

    def combine(stock: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        if (micro_batch := current()) and micro_batch[Combine].skips(index):
            _skipping.append(dispatcher.hidden_shape[:-1].numel())
        try:
            return stock(*args, **kwargs)
        finally:
            _skipping.clear()

    overrides.wrap(chunk.decoder.layers[layer.place.position], "forward", run)
    overrides.wrap(dispatcher, "token_combine", combine)


def _unread(like: Tensor, rows: int) -> Tensor:
    return like.new_full((rows, *like.shape[1:]), torch.nan)


class _BackwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, count: int, back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.back = back
        return _unread(rows, count)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


def patch_transports(overrides: Overrides) -> str:
    """Below the dispatchers, which do more in their combine than to exchange rows."""

    def all_to_all(
        stock: Callable[..., Tensor], group: object, rows: Tensor, *sizes: Any, **options: Any
    ) -> Tensor:
        if not _skipping:
            return stock(group, rows, *sizes, **options)
        incoming, outgoing = sizes
        return _BackwardOnly.apply(
            rows, int(sum(incoming)), lambda back: stock(group, back, outgoing, incoming, **options)
        )

    def combine(rows: Tensor, previous_event: object = None, **_: object) -> object:
        return _unread(rows, _skipping[0]), None, previous_event

    def get_buffer(stock: Callable[..., object], *args: object) -> object:
        return types.SimpleNamespace(combine=combine) if _skipping else stock(*args)

    overrides.wrap(token_dispatcher, "all_to_all", all_to_all)
    overrides.wrap(fused_a2a, "get_buffer", get_buffer)
    return "the dispatchers' transports, to leave out a combine that backward does not read"
