"""Keeping an inference engine's placement up to date from the training step's counts."""

import threading
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import MAX_LAYERS, counts_array, layer_numbers, whole_number
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.files import PathLike, local_path, require_writable
from megatron_moe_ext.loads import model_load
from megatron_moe_ext.placement.cluster import Cluster
from megatron_moe_ext.placement.dispatch import Rule
from megatron_moe_ext.placement.formats import fastdeploy, rule_for, writer_for
from megatron_moe_ext.placement.placement import Placement
from megatron_moe_ext.placement.planner import plan_placement


class PlacementManager:
    """Adds up counts, re-plans from them every `interval` steps, and writes the plan to `path`.

    It starts from a plan for even load, which it does not write, and it never reads `path`. So on
    resume, pass the engine's placement to `adopt` on every rank. Equal counts give equal plans. If
    a write fails, the old file stays, and `update`, `adopt` and `placement` raise until one works.

    `layers` and `num_model_layers` are as in `Placement`, and `format` as in its `save`. The other
    arguments are as in `plan_placement`, but `dispatch` defaults to that of the format's engine.
    """

    def __init__(
        self,
        *,
        layers: Sequence[int],
        num_model_layers: int,
        num_experts: int,
        num_ranks: int,
        num_slots: int,
        num_nodes: int | None = None,
        num_groups: int = 1,
        num_mtp_layers: int = 0,
        interval: int = 1,
        path: PathLike | None = None,
        format: str = "sglang",
        dispatch: Rule | None = None,
        tp_size: int = 1,
    ) -> None:
        self._num_model_layers = whole_number("num_model_layers", num_model_layers, most=MAX_LAYERS)
        self._num_mtp_layers = num_mtp_layers
        self._layers = layer_numbers(layers, num_model_layers)
        self._cluster = Cluster.checked(
            num_experts,
            num_ranks,
            num_slots,
            num_nodes,
            num_groups,
            rule_for(format, dispatch),
            tp_size,
        )
        self._interval = whole_number("interval", interval)
        self._path = None if path is None else local_path(path).absolute()
        self._writer = writer_for(self._path, format)
        self._unwritten: np.ndarray | None = None  # The counts of a plan that `path` lacks.
        if self._path is not None:
            require_writable(self._path.parent)
        self._steps = 0
        self._counts = np.zeros((len(self._layers), num_experts), np.int64)
        even = self._plan(np.ones_like(self._counts), None)
        self._placement = even.with_layers(self._layers, num_model_layers)
        self._tables: fastdeploy.Tables | None = None  # Large, so made only on request.
        self._due: np.ndarray | None = None  # The counts of a plan that `feed` has yet to finish.
        self._thread: threading.Thread | None = None

    @property
    def placement(self) -> Placement:
        """The current placement. Reading it waits until `path` holds it."""
        self._settle()
        self._write()
        return self._placement

    def update(self, counts: ArrayLike) -> bool:
        """Add one step's counts `[MoE layers, experts]`. Returns whether it made a new plan.

        Every `interval`-th call plans from the sum, starting from the current placement.
        """
        if not self._add(counts):
            return False
        self._settle()
        self.adopt(self._plan(self._counts, self._placement))
        return True

    def feed(self, counts: ArrayLike) -> None:
        """Like `update`, but a thread plans, and a failed write only warns. Training calls it."""
        if not self._add(counts):
            return
        self._settle()
        self._due = self.counts(reset=True)
        # Python joins it at exit. If it raises, Python prints why, and `_settle` tries again.
        self._thread = threading.Thread(target=self._finish, name="placement", daemon=False)
        self._thread.start()
        if self._tables is not None:  # Views of them are read without a call that could wait.
            self._settle()

    def wait(self) -> None:
        """Return once the thread of `feed` has finished."""
        if self._thread is not None:
            self._thread.join()

    def adopt(self, placement: Placement, *, reset_counts: bool = True) -> None:
        """Make `placement` the current one, and write it. Later plans start from it."""
        self._cluster.check_fits(placement, len(self._layers), "The placement")
        if placement.layers not in (None, self._layers):
            raise MoeExtError(
                f"The placement is for layers {placement.layers}, not {self._layers}. Give one "
                "for this model."
            )
        self._settle()
        self._replace(placement, self.counts(reset=reset_counts))
        self._write()

    def counts(self, *, reset: bool = False) -> np.ndarray:
        """A copy of the int64 counts `[MoE layers, experts]` since the last plan or reset."""
        counts = self._counts.copy()
        if reset:
            self._counts[...] = 0
        return counts

    def tables(self, layer: int | None = None) -> fastdeploy.Tables:
        """FastDeploy's tables, whole or for one model layer, as read-only views of each new plan.

        After this call, plans are made inside the training step, so that the views are never stale.
        """
        if layer is not None:
            whole_number("layer", layer, 0, most=self._num_model_layers - 1)
        self._tables = self._tables or fastdeploy.tables(self.placement)
        views = [table[... if layer is None else layer] for table in self._tables]
        for view in views:
            view.flags.writeable = False
        return fastdeploy.Tables(*views)

    def _add(self, counts: ArrayLike) -> bool:
        """Count one step. Returns whether a plan is due."""
        self._counts += counts_array(
            counts, layers=len(self._layers), experts=self._cluster.experts
        )
        self._steps += 1
        return self._steps % self._interval == 0

    def _settle(self) -> None:
        self.wait()
        try:
            self._finish()
        finally:
            self._due = None

    def _finish(self) -> None:
        if self._due is None:
            return
        self._replace(self._plan(self._due, self._placement), self._due)
        self._due = None
        try:
            self._write()
        except MoeExtError as error:  # Training goes on. Whoever reads `placement` gets the error.
            warnings.warn(f"{error} The file keeps its old plan.", MoeExtWarning, stacklevel=1)

    def _plan(self, load: np.ndarray, previous: Placement | None) -> Placement:
        return plan_placement(
            load,
            num_ranks=self._cluster.ranks,
            num_slots=self._cluster.slots,
            num_nodes=self._cluster.dispatch.nodes,
            num_groups=self._cluster.groups,
            previous=previous,
            num_mtp_layers=self._num_mtp_layers,
            dispatch=self._cluster.dispatch.rule,
            tp_size=self._cluster.dispatch.tp_size,
        )

    def _replace(self, placement: Placement, counts: np.ndarray) -> None:
        self._placement = placement.with_layers(self._layers, self._num_model_layers)
        if self._tables is not None:
            for held, new in zip(self._tables, fastdeploy.tables(self._placement), strict=True):
                held[...] = new
        self._unwritten = counts

    def _write(self) -> None:
        if self._path is None or self._unwritten is None:
            return
        if self._writer is fastdeploy:
            load = model_load(self._unwritten, self._layers, self._num_model_layers)
            fastdeploy.write(self._placement, self._path, load)
        else:
            self._writer.write(self._placement, self._path)
        self._unwritten = None
