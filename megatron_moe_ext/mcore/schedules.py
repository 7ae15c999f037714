"""How Megatron runs a model, and so which micro-batch is current. No other file knows.

A forward is one call of the decoder or, under `overlap_moe_expert_parallel_comm`, a plan whose
nodes run later, in turns with another micro-batch's backward.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.pipeline_parallel import schedules
from megatron.core.pipeline_parallel.utils import AbstractSchedulePlan
from torch import Tensor, nn

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.batch import Batch, Inputs
from megatron_moe_ext.mcore.convention import Convention
from megatron_moe_ext.mcore.micro_batch import MicroBatch, Run
from megatron_moe_ext.mcore.model import Chunk
from megatron_moe_ext.mcore.trail import Trail
from megatron_moe_ext.mcore.unsupported import require_supported
from megatron_moe_ext.overrides import Overrides

Call = Callable[..., object]
_retrying = False  # from an overflow of Megatron's paged stash to the end of the next schedule


@dataclass
class _Running:
    run: Run
    chunks: Sequence[nn.Module]
    calls: Counter[int] = field(default_factory=Counter)  # of forward_step, by id of the chunk
    last: bool = False  # whether forward_step is in a chunk's last micro-batch
    call: object = None  # stands for the call of forward_step that is running

    def forward_step(
        self, step: Call, data: object, chunk: nn.Module, *args: Any, **kw: Any
    ) -> object:
        self.calls[id(chunk)] += 1
        self.last, self.call = self.calls[id(chunk)] >= self.run.size, object()
        return step(data, chunk, *args, **kw)


_running: list[_Running] = []  # a schedule may call another one


@contextmanager
def _following(arguments: dict[str, Any]) -> Iterator[None]:
    """Around a schedule that is about to be called with these `arguments`."""
    model = arguments["model"]
    chunks = model if isinstance(model, Sequence) else [model]
    ddp = all(isinstance(chunk, DistributedDataParallel) for chunk in chunks)
    run = Run(arguments["num_microbatches"], bool(arguments.get("forward_only")), ddp)
    _running.append(running := _Running(run, chunks))
    step, failed = arguments["forward_step_func"], True
    arguments["forward_step_func"] = functools.partial(running.forward_step, step)
    try:
        yield
        failed = False
    finally:
        _running.pop()
        for end in run.at_end:
            end(failed)


def is_rerun() -> bool:
    """Whether Megatron is running an iteration's forward-backward for the second time."""
    return _retrying or internals.rerunning_in_place()


def patch_schedules(
    overrides: Overrides,
    step_for: Callable[[Sequence[nn.Module], bool], AbstractContextManager[object]],
) -> str:
    """A launcher then gets statistics, balancing and alarms without calling `moe.step()`."""

    def run(schedule: Call, **kwargs: Any) -> object:
        global _retrying
        try:
            with step_for(kwargs["model"], bool(kwargs.get("forward_only"))), _following(kwargs):
                return schedule(**kwargs)
        finally:
            _retrying = False

    def retry(prepare: Call, *args: object, **kwargs: object) -> None:
        global _retrying
        prepare(*args, **kwargs)
        _retrying = True

    def reduce(start: Call, buckets: Any, *args: object, **kwargs: object) -> object:
        for complete in _running[-1].run.before_reduce if _running else ():
            complete(buckets.params)
        return start(buckets, *args, **kwargs)

    overrides.wrap(internals.bucket_group_class(), "start_grad_sync", reduce)
    for name in internals.SCHEDULES:
        overrides.wrap(schedules, name, run)
    stash = sys.modules.get("megatron.core.transformer.moe.paged_stash")
    if runner := getattr(stash, "PagedStashRunner", None):
        overrides.wrap(runner, "prepare_for_rerun", retry)
    return "the schedules, to open a step around each forward-backward"


class Schedule:
    """Follows one chunk.

    `new` gives the next forward's micro-batch, or None to stay out of it. It is told which call of
    `forward_step` is running, if any. `intervenes` says that no recompute may be left alone.
    """

    def __init__(
        self, chunk: Chunk, new: Callable[[Chunk, object], MicroBatch | None], intervenes: bool
    ) -> None:
        self._chunk, self._new, self._convention = chunk, new, Convention()
        self._trail: Trail[MicroBatch | None] = Trail()
        self._entered: MicroBatch | None = None
        self._since = 0  # the first autograd node of the decoder call that is running
        self._inputs = Inputs()
        # Once this is set, a recompute that has lost its micro-batch might be wrong.
        self._intervenes = intervenes
        self.last_device: torch.device | None = None

    def install(self, overrides: Overrides) -> None:
        owner, decoder = self._chunk.owner, self._chunk.decoder
        overrides.wrap(owner, "forward", self._model_forward)
        overrides.wrap(decoder, "forward", self._decoder_forward)
        for position, layer in enumerate(decoder.layers):
            for name in filter(functools.partial(hasattr, layer), internals.LAYER_ENTRIES):
                overrides.wrap(layer, name, functools.partial(self._layer_forward, position))
        if hasattr(owner, "build_schedule_plan"):
            overrides.wrap(owner, "build_schedule_plan", self._build_plan)

    def current(self) -> MicroBatch | None:
        """The micro-batch whose forward is running or being recomputed, once it has begun."""
        if (micro_batch := self._find()) is not None:
            micro_batch.begin()
        return micro_batch

    def _find(self) -> MicroBatch | None:
        if self._entered is not None or (node := internals.running_node()) is None:
            return self._entered
        try:
            return self._trail.find(node)
        except LookupError:
            if not self._intervenes:
                return None
            raise MoeExtError(
                "A layer ran again in backward, and no forward of the attached model leads to it, "
                "so its routes are unknown. Attach before the forward, and call the whole model."
            ) from None

    @contextmanager
    def _enter(self, micro_batch: MicroBatch | None) -> Iterator[None]:
        before, self._entered = self._entered, micro_batch
        try:
            yield
        finally:
            self._entered = before

    def _open(self) -> MicroBatch | None:
        owner, running = self._chunk.owner, _running[-1] if _running else None
        if running is None or not any(owner in chunk.modules() for chunk in running.chunks):
            return self._new(self._chunk, None)
        if micro_batch := self._new(self._chunk, running.call):
            micro_batch.join(running.run, running.last)
        return micro_batch

    def _start(self, micro_batch: MicroBatch, hidden: Tensor, inputs: Inputs) -> None:
        config, self.last_device = self._chunk.decoder.config, hidden.device
        if micro_batch.block is not None and micro_batch.block.steers:
            require_supported(config, replay=True)
            self._intervenes = True
        groups = micro_batch.topology.groups
        micro_batch.open(Batch(config, groups, hidden, inputs, self._convention))

    # The ordinary schedules.

    def _model_forward(self, forward: Call, *args: Any, **kwargs: Any) -> object:
        given = kwargs | dict(zip(("input_ids", "position_ids"), args, strict=False))
        self._inputs = Inputs(given.get("input_ids"), given.get("position_ids"))
        try:
            return forward(*args, **kwargs)
        finally:
            self._inputs = Inputs()

    def _decoder_forward(self, forward: Call, *args: Any, **kwargs: Any) -> object:
        decoder, in_backward = self._chunk.decoder, internals.running_node() is not None
        if in_backward and self._intervenes:
            raise MoeExtError(
                "The whole decoder ran again in backward, where its routes are gone. Use "
                "Megatron's recompute_granularity in place of a checkpoint around the model."
            )
        hidden = internals.peek(
            _first(args, kwargs) if decoder.pre_process else decoder.input_tensor
        )
        if micro_batch := None if in_backward else self._open():
            packed, mask = kwargs.get("packed_seq_params"), kwargs.get("padding_mask")
            self._start(micro_batch, hidden, Inputs(*self._inputs[:2], packed, mask))
        self._since = internals.node_number()
        try:
            with self._enter(micro_batch):
                output = forward(*args, **kwargs)
            self._mark(hidden, output, micro_batch)
        finally:
            self._since = 0
        if micro_batch is not None:
            micro_batch.finish()
        return output

    def _layer_forward(self, position: int, forward: Call, *args: Any, **kwargs: Any) -> object:
        with self._enter(micro_batch := self._find()):
            if micro_batch is not None:
                micro_batch.before_layer(position)
            output = forward(*args, **kwargs)
        # In a recompute too, for a checkpoint inside the one that is running.
        self._mark(_first(args, kwargs), output, micro_batch)
        return output

    def _mark(self, hidden: object, output: object, micro_batch: MicroBatch | None) -> None:
        if isinstance(hidden, Tensor) and not torch.is_inference_mode_enabled():
            self._trail.mark(hidden, output, micro_batch, self._since)

    # The overlap schedule. Its recompute runs the same nodes again, so it needs no marks.

    def _build_plan(
        self, build: Callable[..., AbstractSchedulePlan], *args: object, **kwargs: object
    ) -> AbstractSchedulePlan:
        plan, micro_batch = build(*args, **kwargs), self._open()
        if micro_batch is None:
            return plan
        if micro_batch.block is not None:
            micro_batch.block.used = True
        # These must not refer to the plan or its nodes: Megatron counts on those dying at once.
        state, embed = plan.state, plan.pre_process.forward_func
        last = self._chunk.layers[-1].place.position if self._chunk.layers else None

        def begin() -> object:
            hidden = embed()
            packed, mask = state.packed_seq_params, getattr(state, "padding_mask", None)
            inputs = Inputs(state.input_ids, state.position_ids, packed, mask)
            self._start(micro_batch, hidden, inputs)
            if last is None:
                micro_batch.finish()
            return hidden

        def run(position: int, name: str, submodule: Call, *args: object) -> object:
            with self._enter(micro_batch):
                if name in ("attn", "pre_dispatch_computation"):
                    micro_batch.before_layer(position)
                output = submodule(*args)
            # Here and not in the last node, which is on the communication stream.
            if (position, name) == (last, "mlp") and not micro_batch.finished:
                micro_batch.finish()
            return output

        plan.pre_process.forward_func = begin
        for layer in self._chunk.layers:
            if not hasattr((nodes := plan.get_layer(layer.place.position)), "mlp"):
                raise internals.unknown_release("the overlap schedule has no node named mlp")
            for name, node in vars(nodes).items():
                if hasattr(node, "submodule"):
                    node.submodule = functools.partial(
                        run, layer.place.position, name, node.submodule
                    )
        return plan


def _first(args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Tensor | None:
    return args[0] if args else kwargs.get("hidden_states")
