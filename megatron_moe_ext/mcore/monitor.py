"""What happens with a finished step: alarms, statistics files and the engine's placement."""

import dataclasses
import logging
import warnings
import weakref
from pathlib import Path

from megatron_moe_ext._files import require_writable
from megatron_moe_ext.balance.manager import PlacementManager
from megatron_moe_ext.config import Config
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.mcore.step import StepReport, Totals
from megatron_moe_ext.mcore.topology import Topology
from megatron_moe_ext.stats.files import StatisticsWriter, parse_step_range

_log = logging.getLogger("megatron_moe_ext")
# The models that have trained in this process, so that a second one never shares the first's files.
_trained: "weakref.WeakValueDictionary[int, Monitor]" = weakref.WeakValueDictionary()


class Monitor:
    def __init__(self, topology: Topology, config: Config) -> None:
        self._topology, self._config = topology, config
        self.step_number = config.first_step
        steps = config.statistics_steps
        self._window = None if steps is None else parse_step_range(steps)
        self._warned: set[str] = set()
        self._ordinal: int | None = None
        self._writer: StatisticsWriter | None = None
        if topology.is_first_rank and config.statistics_path is not None:
            require_writable(config.statistics_path)
        self.manager = self._new_manager(0)

    @property
    def writes_statistics(self) -> bool:
        in_window = self._window is None or self.step_number in self._window
        return self._config.statistics_path is not None and in_window

    def observe(self, totals: Totals, report: StepReport) -> None:
        metrics = report.metrics()
        if totals.sums["replays"]:
            self._check(metrics["moe/agreement"], metrics["moe/fallback_fraction"])
        if not totals.sums["trainings"]:
            return
        if self._ordinal is None:
            self._ordinal = min(set(range(len(_trained) + 1)) - set(_trained))
            _trained[self._ordinal] = self
            if self._ordinal:
                self.manager = self._new_manager(self._ordinal)
        if self._topology.is_first_rank:
            _log.info("step %d: %s", self.step_number, metrics)
            if self.writes_statistics:
                self._write(totals)
        if self.manager is not None:
            self.manager.update(report.expert_counts.numpy())
        self.step_number += 1

    def close(self) -> None:
        if self._ordinal is not None and _trained.get(self._ordinal) is self:
            del _trained[self._ordinal]
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _write(self, totals: Totals) -> None:
        shape, path = self._topology.engine_shape, self._config.statistics_path
        assert path is not None
        try:
            self._writer = self._writer or StatisticsWriter(
                path / f"model{self._ordinal}" if self._ordinal else path,
                layers=shape.moe_layers,
                num_model_layers=shape.num_layers,
                num_experts=shape.num_experts,
                topk=shape.topk,
                ep_size=self._topology.groups.ep.size(),
            )
        except MoeExtError as error:  # the folder was writable at start-up
            warnings.warn(f"Statistics are not being saved. {error}", MoeExtWarning, stacklevel=2)
            return
        self._writer.write(self.step_number, totals.counts.numpy())
        if self._window is not None and self.step_number == self._window[-1]:
            self._writer.close()

    def _new_manager(self, ordinal: int) -> PlacementManager | None:
        if self._config.placement is None:
            return None
        shape, settings = self._topology.engine_shape, dataclasses.asdict(self._config.placement)
        path: Path | None = settings.pop("path")
        if path is not None and ordinal:
            path = path.with_name(f"model{ordinal}.{path.name}")
        return PlacementManager(
            layers=shape.moe_layers,
            num_model_layers=shape.num_layers,
            num_experts=shape.num_experts,
            path=path if self._topology.is_first_rank else None,
            **settings,
        )

    def _check(self, agreement: float, fallback: float) -> None:
        if agreement < self._config.min_agreement:
            self._alarm(
                "min_agreement",
                f"Only {agreement:.1%} of the replayed routes agree with the live router, so they "
                "may be misaligned. `moe-ext replay` names the cause.",
            )
        if fallback > self._config.max_fallback_fraction:
            self._alarm(
                "max_fallback_fraction",
                f"{fallback:.1%} of this step's routes were missing and fell back to the live "
                "router. `moe-ext check` shows where.",
            )

    def _alarm(self, setting: str, message: str) -> None:
        message += f" If this is expected, change {setting}."
        if self._config.strict:
            raise MoeExtError(message)
        if setting not in self._warned:
            self._warned.add(setting)
            warnings.warn(message, MoeExtWarning, stacklevel=2)
