"""The handle that `attach` returns: replay, record and step for one model."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from numpy.typing import ArrayLike
from torch.optim.optimizer import register_optimizer_step_pre_hook

from megatron_moe_ext.config import BALANCING_KEYS, SHARED_KEYS, Config
from megatron_moe_ext.debug.dumper import Dumper
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore import internals
from megatron_moe_ext.mcore.alarms import Alarms, announce
from megatron_moe_ext.mcore.block import Block, Item, checked, described, sized
from megatron_moe_ext.mcore.dumps import LayerDumps
from megatron_moe_ext.mcore.exchange.shortcuts import Shortcuts
from megatron_moe_ext.mcore.exchange.splits import Splits
from megatron_moe_ext.mcore.experts import recordings
from megatron_moe_ext.mcore.experts.gaps import Gaps
from megatron_moe_ext.mcore.experts.load import Load
from megatron_moe_ext.mcore.experts.replay import Replay
from megatron_moe_ext.mcore.experts.router import RouterHook
from megatron_moe_ext.mcore.feed import Feed
from megatron_moe_ext.mcore.hosts import Hosts
from megatron_moe_ext.mcore.job_file import write_job_file
from megatron_moe_ext.mcore.micro_batch import MicroBatch, Part
from megatron_moe_ext.mcore.model import Chunk, ConfigView, Topology, gather_objects
from megatron_moe_ext.mcore.outputs import Outputs
from megatron_moe_ext.mcore.proof import Proof
from megatron_moe_ext.mcore.replicas.balancer import Balancer
from megatron_moe_ext.mcore.report import StepReport
from megatron_moe_ext.mcore.schedules import Schedule, is_rerun
from megatron_moe_ext.mcore.step import Step
from megatron_moe_ext.mcore.unsupported import refuse, unsupported_settings
from megatron_moe_ext.overrides import Overrides
from megatron_moe_ext.placement.manager import PlacementManager
from megatron_moe_ext.rollouts.routes import Routes
from megatron_moe_ext.rollouts.sample import Sample

# A decoder owns its handle, so that dropping a model frees both.
_HANDLE = "_moe_ext_handle"


class MoeHandle:
    """One attached model. Get it from `attach`.

    `token_index` describes any batch layout but the default ones. It is shaped like this rank's
    `input_ids` and holds each token's offset in the concatenated sequences, or -1 for padding.

    Attributes:
        last_report: The report of the last finished step, also of one that opened by itself.
    """

    def __init__(
        self, owners: Sequence[GPTModel], ddp: Mapping[str, object], config: Config, replay: bool
    ) -> None:
        self._config, self._overrides, self._attached = config, Overrides(), True
        self._topology = topology = Topology.gather(owners)
        self._block: Block | None = None
        self._step: Step | None = None
        self._failed_step: Step | None = None
        self._feed: Feed | None = None
        self._outputs, self._alarms = Outputs(topology, config), Alarms(topology, config)
        # Each makes one part of every micro-batch. They begin in this order.
        self._parts: list[Callable[[], Part]] = [Proof, Load, Gaps]
        self._balancer: Balancer | None = None
        self._schedules: list[Schedule] = []
        self._model = owners[0]
        self.last_report: StepReport | None = None
        try:
            chunks = self._find_chunks(owners)
            # Ranks may differ in the files that they ask for, but not in their collectives.
            jobs, dumps = zip(
                *topology.everyones((config.verify_job_path, config.dump_path)), strict=True
            )
            if job := next(filter(None, jobs), None):
                write_job_file(job, chunks, ddp, config, topology)
            self._require_supported(chunks, ddp, replay)
            # A model that is not to replay would gain nothing, and dumps must not hold fillers.
            fast = config.fast_dispatch and replay and not any(dumps)
            shortcuts = Shortcuts(chunks) if fast else None
            balanced = config.spare_experts_per_rank and topology.groups.ep.size() > 1
            # Stages may differ in their shortcuts, but all must make the group.
            if balanced or shortcuts is not None:
                hosts = Hosts(topology.groups.tp_ep)
            self._parts += shortcuts.parts if shortcuts else []
            if balanced:
                self._balancer = Balancer(chunks, topology, config, hosts)
                self._parts.append(self._balancer.part)
            self._parts += [partial(Splits, hosts), Replay] if shortcuts else [Replay]
            with topology.failing_together():
                self._outputs.start()
                self._install(chunks, shortcuts)
        except BaseException:
            self.detach()
            raise

    def _find_chunks(self, owners: Sequence[GPTModel]) -> list[Chunk]:
        """Collective, and raises on all ranks if any was given the wrong config or chunks."""
        spares = self._config.spare_experts_per_rank
        keys, pipeline = SHARED_KEYS + BALANCING_KEYS, self._topology.groups.pp
        mine = [
            getattr(self._config, key) if spares or key in SHARED_KEYS else None for key in keys
        ]
        everyones = self._topology.everyones(mine)
        with self._topology.failing_together():
            for key, *values in zip(keys, *everyones, strict=True):
                if len(set(values)) > 1:
                    raise MoeExtError(f"{key} differs between ranks. Give all the same config.")
            wanted = owners[0].decoder.config.virtual_pipeline_model_parallel_size or 1
            if len(owners) != wanted:
                raise MoeExtError(
                    f"Got {len(owners)} model chunks where virtual_pipeline_model_parallel_size "
                    f"makes {wanted}. Attach all chunks of one model together, and each model "
                    "apart."
                )
            return [
                Chunk.find(n * pipeline.size() + pipeline.rank(), owner, self._topology.shape)
                for n, owner in enumerate(owners)
            ]

    def _require_supported(
        self, chunks: list[Chunk], ddp: Mapping[str, object], replay: bool
    ) -> None:
        """Collective. Every rank names the unsupported settings of all ranks."""
        balancing, dumps = self._config.spare_experts_per_rank > 0, bool(self._config.dump_path)
        mine: list[str] = []
        on = {name: value for name, value in ddp.items() if value}
        for chunk in chunks:
            mine += chunk.unsupported(self._topology.shape)
            for view in (ConfigView(settings, **on) for settings in chunk.configs):
                mine += unsupported_settings(view, replay=replay, balancing=balancing, dumps=dumps)
        refuse(problem for theirs in self._topology.everyones(mine) for problem in theirs)

    def _install(self, chunks: list[Chunk], shortcuts: Shortcuts | None) -> None:
        dumper = None if self._config.dump_path is None else Dumper(self._config.dump_path)
        for chunk in chunks:
            schedule = Schedule(chunk, self._new_micro_batch, self._balancer is not None)
            self._schedules.append(schedule)
            schedule.install(self._overrides)
            for index, layer in enumerate(chunk.layers):
                for router in layer.routers:
                    RouterHook(router, index, schedule.current).install(self._overrides)
            if self._balancer is not None:
                self._balancer.install(self._overrides, chunk, schedule.current)
            if shortcuts:  # on the balancer's dispatcher, if it has put one in
                shortcuts.install(self._overrides, chunk, schedule.current)
            if dumper is not None:
                dumper.start()
                LayerDumps(dumper, self._topology, schedule.current).install(self._overrides, chunk)
            self._overrides.set(chunk.decoder, _HANDLE, self)

    def _new_micro_batch(self, chunk: Chunk, call: object) -> MicroBatch | None:
        block, step = self._block, self._step
        if block is not None and block.used:
            raise MoeExtError("A second forward ran in one block. Give each forward its own.")
        if self._feed is not None and (call is not None or block is None):
            fed = self._feed.block(chunk.number, call)
            block = block or fed
        counted_already = step is not None and is_rerun() and not step.rerun
        if counted_already or (step and step.implicit and not (block and block.replays)):
            step = None
        if not (block or step or self._balancer or self._config.dump_path):
            return None
        return MicroBatch(chunk, self._topology, block, step, [new() for new in self._parts])

    @property
    def _device(self) -> torch.device:
        """For collectives. A backend's name does not tell it, and weights may be offloaded."""
        return self._schedules[0].last_device or next(self._model.parameters()).device

    def replay(
        self,
        routes: Sequence[Item],
        *,
        token_index: ArrayLike | None = None,
        observe: bool = False,
        lengths: Sequence[int] | None = None,
        prompt_lengths: Sequence[int] | None = None,
        names: Sequence[object] | None = None,
    ) -> AbstractContextManager[list[Routes]]:
        """Make the one forward in this block, and its recompute, use these routes.

        `routes` holds a `Sample` or a `Routes` for each sequence, in batch order. With `observe`,
        the block yields what the routers would have chosen instead, as `record` does. Outside a
        step, leaving the block checks the routes, and is collective over this pipeline stage.

        None in place of a `Routes` declares a failed sample, which takes the router's own top-k.
        It fills its whole row or slot, unless `lengths` gives every sequence's number of tokens.
        `prompt_lengths` and `names` tell the checks what a `Sample` would.
        """
        samples = described(routes, lengths=lengths, prompt_lengths=prompt_lengths, names=names)
        unsized = [i for i, item in enumerate(routes) if item is None and lengths is None]
        recorded: list[Routes] | None = [] if observe else None
        return self._around_forward(Block(samples, token_index, True, recorded, unsized))

    def record(
        self, lengths: Sequence[int] | Sequence[Sample], *, token_index: ArrayLike | None = None
    ) -> AbstractContextManager[list[Routes]]:
        """Yield a list that holds, after the block, the routes that its one forward chose.

        `lengths` holds each sequence's number of tokens, or its `Sample`. The routes cover whole
        sequences and this chunk's layers, and the block is collective over TP and CP.
        Under the overlap schedule the forward runs later, and the step's end fills the list.
        """
        return self._around_forward(Block(sized(lengths), token_index, recorded=[]))

    def live(
        self, lengths: Sequence[int] | Sequence[Sample], *, token_index: ArrayLike | None = None
    ) -> AbstractContextManager[list[Routes]]:
        """Leave the routing of this block's forward alone, but keep its padding out of counts."""
        return self._around_forward(Block(sized(lengths), token_index))

    @contextmanager
    def _around_forward(self, block: Block) -> Iterator[list[Routes]]:
        self._require_attached()
        if self._block is not None:
            raise MoeExtError("replay, record and live blocks of one model do not nest. Use one.")
        alone = block.replays and self._step is None
        with self._stepping(implicit=True, one_stage=True) if alone else nullcontext():
            if block.replays and self._step is not None:
                self._step.pending = True
            self._block = block
            try:
                yield [] if block.recorded is None else block.recorded
            finally:
                self._block, block.closed = None, True
            if not block.used:
                raise MoeExtError(
                    "No forward of the attached model finished inside this block, so nothing was "
                    "replayed or recorded. Call the model that this handle came from."
                )

    def gather(self, routes: Sequence[Routes], *more: Sequence[Routes]) -> list[Routes]:
        """Complete recorded routes with the other pipeline stages' layers.

        Collective over the pipeline, so call it outside the schedule. With VPP, pass the list of
        each of this rank's chunks: `gather(*by_chunk)`. Beside its result, it needs memory for a
        copy of the longest sequence's routes.
        """
        pipeline, problem = self._topology.groups.pp, None
        try:
            parts = [checked(part, Routes) for part in (routes, *more)]
        except MoeExtError as error:
            problem = str(error)
        if problem := next(filter(None, gather_objects(problem, pipeline)), None):
            raise MoeExtError(problem)
        return recordings.gather(parts, pipeline, self._device)

    @contextmanager
    def step(
        self,
        routes: Sequence[Sequence[Item]] | None = None,
        *,
        replay: bool = True,
        record: bool = False,
        token_index: Sequence[ArrayLike | None] | None = None,
    ) -> Iterator[StepReport]:
        """Count and check the forwards in this block, and yield their report. Collective on exit.

        If the block raises on some ranks, the others raise at its end.

        Args:
            routes: A list of `Sample`s for each of this rank's micro-batches, in order. Each
                forward then gets its own with no block around it. Lists of `Routes` only help
                balancing to choose replicas for the whole step.
            replay: Whether those forwards use the samples' routes.
            record: Whether to keep the routers' own top-k for them, as `report.recorded`.
            token_index: One for each micro-batch.
        """
        self._require_attached()
        _require_no_block(self)
        if self._step is not None:
            raise MoeExtError("A step is already open on this model. Steps do not nest.")
        with self._stepping() as step:
            parts = [] if routes is None else list(routes)
            if any(isinstance(part, Routes | Sample) for part in parts):
                raise MoeExtError("step() takes one list of samples for each micro-batch.")
            announced, feed = [described(part) for part in parts], None
            if any(isinstance(item, Sample) for part in parts for item in part):
                feed = self._feed = Feed(parts, token_index, replay, record)
            elif record or not replay or token_index is not None:
                raise MoeExtError("replay, record and token_index need each micro-batch's Samples.")
            step.announced = announced if replay else []
            yield step.report
        step.report.recorded = feed.recorded() if feed else []

    def compare_logprobs(
        self,
        trainer_logprobs: Any,
        rollout_logprobs: Any,
        mask: Any = None,
        *,
        names: Sequence[str] | None = None,
        truncated: bool = False,
    ) -> None:
        """Have the open step judge these log-probs when it ends. It waits for nothing.

        Call it on the ranks that have them, such as in the last stage's loss function.

        Args:
            trainer_logprobs: `[samples, tokens]` or a list of sequences, from before the update.
            rollout_logprobs: The engine's, in the same shape.
            mask: Set at the tokens that the engine sampled.
            names: Default to those of the last forward's samples.
            truncated: The engine samples with top-p or top-k, and the trainer does not follow it.
        """
        if (step := self._step) is None or step.implicit:
            raise MoeExtError("compare_logprobs() needs an open step. Call it inside moe.step().")
        count = len(trainer_logprobs)
        if names is None:
            last = step.counted.last_names
            names = last if len(last) == count else [f"a sample on rank {dist.get_rank()}"] * count
        if len(names) != count:
            raise MoeExtError(f"Got {len(names)} names for {count} samples. Pass one for each.")
        step.logprobs.truncated |= truncated
        if self._topology.groups.tp.rank() == 0:  # the others have the same
            step.logprobs.add(trainer_logprobs, rollout_logprobs, mask, list(map(str, names)))

    @contextmanager
    def _stepping(self, implicit: bool = False, one_stage: bool = False) -> Iterator[Step]:
        # The other ranks hear of an error only if this one goes on. Waiting for them as it is
        # raised would hold back an error that ends the job, for as long as they are stuck.
        if self._failed_step is not None:
            with suppress(MoeExtError):
                self._failed_step.agree(self._device)
            self._failed_step = None
        topology = replace(self._topology, one_stage=one_stage)
        step = self._step = Step(topology, is_rerun(), implicit, self._config.min_agreement > 0)
        balancer = None if implicit else self._balancer
        try:
            if balancer is not None:
                balancer.open_step()
            # An optimizer that runs inside the step must not get ahead of the checks.
            with register_optimizer_step_pre_hook(lambda *_: self._check(step)):
                yield step
        except BaseException as error:
            if step.pending or not implicit:
                self._failed_step = Step(topology, step.rerun)
                self._failed_step.error = f"This step failed on rank {dist.get_rank()}: {error!r}"
            raise
        finally:
            self._step = self._feed = None
        with internals.profiled("finish_step"):
            step.closed = True
            self._check(step)
            if (totals := step.report._totals) is not None:
                if balancer is not None and not step.rerun:
                    balancer.forecast.learn(totals.counts.sum(0))
                self._outputs.observe(step, totals)

    def _check(self, step: Step) -> None:
        """Fill the report, and raise if the routes do not belong. Collective."""
        if not step.pending:
            return
        if self._balancer is not None and not step.implicit:
            self._balancer.close_step(step)
        report = step.report
        totals = report._totals = step.reduce(
            self._device, self._outputs.writes_statistics, self._config.max_k3
        )
        report.findings = self._alarms.findings(step, self.step_number, totals, self._device)
        self.last_report = report
        if any(found.stops for found in report.findings):
            self._outputs.observe(step, totals)
        announce(report.findings, step, self.step_number)

    @property
    def step_number(self) -> int:
        """The number of the next training step, from 0. Set it on every rank when resuming."""
        return self._outputs.step_number

    @step_number.setter
    def step_number(self, number: int) -> None:
        if operator.index(number) < 0:
            raise MoeExtError(f"step_number is {number}. Steps count from 0.")
        self._outputs.step_number = operator.index(number)

    @property
    def placement_manager(self) -> PlacementManager | None:
        """The manager that each training step feeds, if the config has a `placement` section."""
        return self._outputs.manager

    def detach(self) -> None:
        """Return the model to stock Megatron. Call it between steps."""
        self._attached = False
        self._overrides.undo()
        self._outputs.close()

    def _require_attached(self) -> None:
        if not self._attached:
            raise MoeExtError("This handle is detached. Call apply_patches() and attach() again.")


# These are functions, so that they stay out of the public class.


def handle_of(owner: GPTModel) -> MoeHandle | None:
    return vars(owner.decoder).get(_HANDLE)


def spare_slots(handle: MoeHandle) -> int:
    return handle._config.spare_experts_per_rank


def step_unless_open(handle: MoeHandle | None, scoring: bool) -> AbstractContextManager[object]:
    """The step around a schedule. That of a scoring pass is collective only if it replays."""
    if handle is not None and not scoring:
        _require_no_block(handle)
    if handle is None or handle._step is not None:
        return nullcontext()
    return handle._stepping(implicit=scoring)


def _require_no_block(handle: MoeHandle) -> None:
    if handle._block is not None:
        raise MoeExtError(
            "A step or a training schedule started inside a replay, record or live block. "
            "Move the block into forward_step, around the model's forward."
        )
