"""The handle that `attach` returns: replay, record and step for one model."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch
import torch.distributed as dist
from megatron.core.models.gpt import GPTModel
from numpy.typing import ArrayLike

from megatron_moe_ext.config import BALANCING_KEYS, Config
from megatron_moe_ext.debug.dumper import Dumper
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore import internals, recordings
from megatron_moe_ext.mcore.block import Block, checked_routes
from megatron_moe_ext.mcore.dumps import LayerDumps
from megatron_moe_ext.mcore.micro_batch import MicroBatch
from megatron_moe_ext.mcore.model import Chunk, Topology, gather_objects
from megatron_moe_ext.mcore.monitor import Monitor
from megatron_moe_ext.mcore.replicas.balancer import Balancer
from megatron_moe_ext.mcore.report import StepReport
from megatron_moe_ext.mcore.router import RouterHook
from megatron_moe_ext.mcore.schedules import Schedule, is_rerun
from megatron_moe_ext.mcore.step import Step
from megatron_moe_ext.mcore.unsupported import require_supported
from megatron_moe_ext.mcore.watch import Watch
from megatron_moe_ext.overrides import Overrides
from megatron_moe_ext.placement.manager import PlacementManager
from megatron_moe_ext.rollouts.routes import Routes

# A decoder owns its handle, so that dropping a model frees both.
_HANDLE = "_moe_ext_handle"


class MoeHandle:
    """One attached model. Get it from `attach`.

    `token_index` describes any batch layout but the default ones. It is shaped like this rank's
    `input_ids` and holds each token's offset in the concatenated sequences, or -1 for padding.

    Attributes:
        last_report: The report of the last finished step, also of one that opened by itself.
    """

    def __init__(self, owners: Sequence[GPTModel], config: Config, replay: bool) -> None:
        self._config, self._overrides, self._attached = config, Overrides(), True
        self._topology = topology = Topology.gather(owners)
        self._block: Block | None = None
        self._step: Step | None = None
        self._failed_step: Step | None = None
        self._monitor = Monitor(topology, config)
        self._watch = Watch(topology, config.min_agreement)
        self._balancer: Balancer | None = None
        self._schedules: list[Schedule] = []
        self._model = owners[0]
        self.last_report: StepReport | None = None
        try:
            chunks = self._find_chunks(owners, replay)
            if config.spare_experts_per_rank and topology.groups.ep.size() > 1:
                self._balancer = Balancer(chunks, topology, config)
            with topology.failing_together():
                self._monitor.start()
                self._install(chunks)
        except BaseException:
            self.detach()
            raise

    def _find_chunks(self, owners: Sequence[GPTModel], replay: bool) -> list[Chunk]:
        """Collective, and raises on all ranks if any has an unsupported setting."""
        spares, dumps = self._config.spare_experts_per_rank, self._config.dump_path is not None
        balancing = tuple(getattr(self._config, key) if spares else None for key in BALANCING_KEYS)
        everyones = gather_objects(balancing, self._topology.groups.tp_dp_cp)
        with self._topology.failing_together():
            for key, *values in zip(BALANCING_KEYS, *everyones, strict=True):
                if len(set(values)) > 1:
                    raise MoeExtError(f"{key} differs between ranks. Give all the same config.")
            wanted = owners[0].decoder.config.virtual_pipeline_model_parallel_size or 1
            if len(owners) != wanted:
                raise MoeExtError(
                    f"Got {len(owners)} model chunks where virtual_pipeline_model_parallel_size "
                    f"makes {wanted}. Attach all chunks of one model together, and each model "
                    "apart."
                )
            chunks = [Chunk.find(owner, self._topology.shape) for owner in owners]
            for settings in (settings for chunk in chunks for settings in chunk.configs):
                require_supported(settings, replay=replay, balancing=spares > 0, dumps=dumps)
        return chunks

    def _install(self, chunks: list[Chunk]) -> None:
        dumper = None if self._config.dump_path is None else Dumper(self._config.dump_path)
        for chunk in chunks:
            schedule = Schedule(chunk, self._new_micro_batch, self._balancer)
            self._schedules.append(schedule)
            schedule.install(self._overrides)
            for index, layer in enumerate(chunk.layers):
                for router in layer.routers:
                    RouterHook(router, index, schedule.current).install(self._overrides)
            if self._balancer is not None:
                self._balancer.install(self._overrides, chunk, schedule.current)
            if dumper is not None:
                dumper.start()
                LayerDumps(dumper, self._topology, schedule.current).install(self._overrides, chunk)
            self._overrides.set(chunk.decoder, _HANDLE, self)

    def _new_micro_batch(self, chunk: Chunk) -> MicroBatch | None:
        block, step = self._block, self._step
        if block is not None and block.used:
            raise MoeExtError("A second forward ran in one block. Give each forward its own.")
        if step is not None and is_rerun() and not step.rerun:
            step = None  # it has counted this forward already
        if not (block or step or self._balancer or self._config.dump_path):
            return None
        micro_batch = MicroBatch(chunk, self._topology, block, step)
        micro_batch.announced = self._step.routes if self._step else []
        return micro_batch

    @property
    def _device(self) -> torch.device:
        """For collectives. A backend's name does not tell it, and weights may be offloaded."""
        return self._schedules[0].last_device or next(self._model.parameters()).device

    def replay(
        self,
        routes: Sequence[Routes | None],
        *,
        token_index: ArrayLike | None = None,
        observe: bool = False,
        lengths: Sequence[int] | None = None,
        prompt_lengths: Sequence[int] | None = None,
        names: Sequence[object] | None = None,
    ) -> AbstractContextManager[list[Routes]]:
        """Make the one forward in this block, and its recompute, use `routes`.

        `routes` holds one `Routes` per sequence, in batch order. With `observe`, the block yields
        what the routers would have chosen instead, as `record` does.

        A sequence whose routes are None takes the router's own top-k and counts as missing. It
        fills its whole row or slot, unless `lengths` gives every sequence's number of tokens.
        `prompt_lengths` and `names` serve the step's diagnosis.
        """
        block = Block.replaying(routes, self._topology, token_index, lengths, prompt_lengths, names)
        return self._around_forward(block, records=observe)

    def record(
        self, lengths: Sequence[int], *, token_index: ArrayLike | None = None
    ) -> AbstractContextManager[list[Routes]]:
        """Yield a list that holds, after the block, the routes that its one forward chose.

        They cover whole sequences and this chunk's layers. `gather` adds the other layers.
        Under the overlap schedule the forward runs later, and the step's end fills the list.
        """
        return self._around_forward(Block.of(lengths, token_index), records=True)

    def live(
        self, lengths: Sequence[int], *, token_index: ArrayLike | None = None
    ) -> AbstractContextManager[list[Routes]]:
        """Leave the routing of this block's forward alone, but keep its padding out of counts."""
        return self._around_forward(Block.of(lengths, token_index), records=False)

    @contextmanager
    def _around_forward(self, block: Block, records: bool) -> Iterator[list[Routes]]:
        self._require_attached()
        if self._block is not None:
            raise MoeExtError("replay, record and live blocks of one model do not nest. Use one.")
        recorded: list[Routes] = []
        self._block, block.recorded = block, recorded if records else None
        try:
            yield recorded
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
        each of this rank's chunks: `gather(*by_chunk)`.
        """
        pipeline, problem = self._topology.groups.pp, None
        try:
            parts = [checked_routes(part) for part in (routes, *more)]
        except MoeExtError as error:
            problem = str(error)
        if problem := next(filter(None, gather_objects(problem, pipeline)), None):
            raise MoeExtError(problem)
        return recordings.gather(parts, pipeline, self._device)

    @contextmanager
    def step(self, routes: Sequence[Sequence[Routes | None]] | None = None) -> Iterator[StepReport]:
        """Count the forwards in this block and yield their report. Collective on exit.

        `routes` holds, for each of this rank's micro-batches, the list that `replay` will get. They
        only help balancing to choose replicas for the whole step.

        If the block raises on some ranks, the others raise at its end.
        """
        self._require_attached()
        if self._step is not None:
            raise MoeExtError("A step is already open on this model. Steps do not nest.")
        if self._block is not None:
            raise MoeExtError(
                "A step or a training schedule started inside a replay, record or live block. "
                "Move the block into forward_step, around the model's forward."
            )
        # The other ranks hear of an error only if this one goes on. Waiting for them as it is
        # raised would hold back an error that ends the job, for as long as they are stuck.
        if self._failed_step is not None:
            with suppress(MoeExtError):
                self._failed_step.agree(self._device)
            self._failed_step = None
        step = self._step = Step(self._topology, is_rerun(), self._watch.active)
        try:
            parts = [] if routes is None else list(routes)
            if any(isinstance(part, Routes) for part in parts):
                raise MoeExtError("step() takes one list of Routes for each micro-batch.")
            step.routes = [some for part in parts if (some := checked_routes(part, optional=True))]
            if self._balancer is not None:
                self._balancer.open_step()
            yield step.report
        except BaseException as error:
            self._failed_step = Step(self._topology, step.rerun)
            self._failed_step.error = f"This step failed on rank {dist.get_rank()}: {error!r}"
            raise
        finally:
            self._step = None
        with internals.profiled("finish_step"):
            if self._balancer is not None:
                self._balancer.close_step(step)
            totals = step.finish(self._device, self._monitor.writes_statistics)
            step.report.findings = self._watch.findings(step, totals.agreement, self._device)
            step.replayed.clear()
            self.last_report = step.report
            if self._balancer is not None and not step.rerun:
                self._balancer.forecast.learn(step.report.expert_counts.numpy())
            self._monitor.observe(totals, step.report, step.rerun)

    @property
    def step_number(self) -> int:
        """The number of the next training step, from 0. Set it on every rank when resuming."""
        return self._monitor.step_number

    @step_number.setter
    def step_number(self, number: int) -> None:
        if operator.index(number) < 0:
            raise MoeExtError(f"step_number is {number}. Steps count from 0.")
        self._monitor.step_number = operator.index(number)

    @property
    def placement_manager(self) -> PlacementManager | None:
        """The manager that each training step feeds, if the config has a `placement` section."""
        return self._monitor.manager

    def detach(self) -> None:
        """Return the model to stock Megatron. Call it between steps."""
        self._attached = False
        self._overrides.undo()
        self._monitor.close()
        if self._balancer is not None:
            self._balancer.close()

    def _require_attached(self) -> None:
        if not self._attached:
            raise MoeExtError("This handle is detached. Call apply_patches() and attach() again.")


# These are functions, so that they stay out of the public class.


def handle_of(owner: GPTModel) -> MoeHandle | None:
    return vars(owner.decoder).get(_HANDLE)


def spare_slots(handle: MoeHandle) -> int:
    return handle._config.spare_experts_per_rank


def step_unless_open(handle: MoeHandle | None) -> AbstractContextManager[object]:
    return nullcontext() if handle is None or handle._step is not None else handle.step()
