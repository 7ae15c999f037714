"""What a finished step leaves behind: the run log, statistics and the engine's placement."""

import dataclasses
import itertools
import logging
import warnings
import weakref
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from megatron_moe_ext.config import Config
from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.errors import MoeExtWarning
from megatron_moe_ext.files import require_writable
from megatron_moe_ext.mcore.model import Topology
from megatron_moe_ext.mcore.report import StepReport, Totals
from megatron_moe_ext.mcore.step import Step
from megatron_moe_ext.placement.manager import PlacementManager
from megatron_moe_ext.stats.files import StatisticsWriter, parse_step_range
from megatron_moe_ext.stats.log import BALANCING, LogWriter

_log = logging.getLogger("megatron_moe_ext")
# Who writes to each path, so that a second model never shares the first one's files.
_writers: "weakref.WeakValueDictionary[Path, Outputs]" = weakref.WeakValueDictionary()


class Outputs:
    def __init__(self, topology: Topology, config: Config) -> None:
        self._topology, self._config = topology, config
        self.step_number = config.first_step
        steps = config.statistics_steps
        self._window = None if steps is None else parse_step_range(steps)
        # A scoring pass has no record of its own, so its findings wait for the next one.
        self._findings: list[Finding[str]] = []
        self._run_log: LogWriter | None = None
        self._writer: StatisticsWriter | None = None
        self._last_written = -1
        self._numbers_repeat = False
        self.manager: PlacementManager | None = None

    def start(self) -> None:
        """Claim the paths to write, and fail now if they cannot be written."""
        if (folder := self._claim(self._config.statistics_path, "{0.name}/model{1}")) is not None:
            self._writer = StatisticsWriter(folder, **self._sizes())
        if (folder := self._claim(self._config.run_log_path, "{0.name}/model{1}")) is not None:
            require_writable(folder)
            self._run_log = LogWriter(
                folder,
                pp_size=self._topology.groups.pp.size(),
                replica_memory_mb=self._config.replica_memory_mb,
                **self._sizes(),
            )
        self.manager = self._new_manager()

    def _claim(self, wanted: Path | None, fallback: str) -> Path | None:
        """The path that this rank writes, if any. A taken one gives way to `fallback` beside it."""
        if wanted is None or not self._topology.is_first_rank:
            return None
        wanted = path = wanted.resolve()
        numbers = itertools.count(1)
        while _writers.setdefault(path, self) is not self:
            path = wanted.parent / fallback.format(wanted, next(numbers))
        if path != wanted:
            warnings.warn(
                f"A model that was attached earlier writes to {wanted}, so this one writes to "
                f"{path}. To choose, call apply_patches(config) before each attach().",
                MoeExtWarning,
                stacklevel=2,
            )
        return path

    @property
    def writes_statistics(self) -> bool:
        in_window = self._window is None or self.step_number in self._window
        return self._config.statistics_path is not None and in_window

    def observe(self, step: Step, totals: Totals) -> None:
        report, metrics = step.report, step.report.metrics()
        stopped = any(found.stops for found in report.findings)
        trained = totals.trains and not (step.rerun or step.implicit or stopped)
        # The latest of each cause, so that a long evaluation keeps few.
        causes = {found.cause for found in report.findings}
        self._findings = report.findings + [f for f in self._findings if f.cause not in causes]
        if trained or stopped:
            self._write_log(report, metrics | {BALANCING: totals.sums["planned"] > 0})
        if not trained:
            return
        if self._topology.is_first_rank:
            _log.info("step %d: %s", self.step_number, metrics)
        # Ranks may differ in whether they ask for statistics, so all go by the agreed answer.
        with self._topology.failing_together() if totals.by_ep_rank else nullcontext():
            self._write(totals) if self.writes_statistics else self._close_writer()
        if self.manager is not None:
            self.manager.feed(report.expert_counts.numpy())
        self.step_number += 1

    def close(self) -> None:
        if self.manager is not None:
            self.manager.wait()
        for path in [path for path, writer in _writers.items() if writer is self]:
            del _writers[path]
        self._close_writer()
        self._writer = None

    def _close_writer(self) -> None:
        if self._writer is not None and self._last_written >= 0:
            self._writer.close()
            self._last_written = -1

    def _sizes(self) -> dict[str, Any]:
        shape = self._topology.engine_shape
        return {
            "layers": shape.moe_layers,
            "num_model_layers": shape.num_layers,
            "num_experts": shape.num_experts,
            "topk": shape.topk,
            "ep_size": self._topology.groups.ep.size(),
        }

    def _write_log(self, report: StepReport, metrics: dict[str, float]) -> None:
        findings, self._findings = self._findings, []
        if self._run_log is not None:
            self._run_log.write(
                self.step_number,
                report.expert_counts.numpy(),
                metrics,
                report.layer_agreement,
                report.layer_missing,
                findings,
                judged=self._config.min_agreement > 0,
            )

    def _write(self, totals: Totals) -> None:
        if self._writer is None:
            return
        self._writer.write(self.step_number, totals.counts)
        # A write after closing copies the files, so wait if this number may come again.
        self._numbers_repeat |= self.step_number == self._last_written
        self._last_written = self.step_number
        if self._window and self.step_number == self._window[-1] and not self._numbers_repeat:
            self._writer.close()

    def _new_manager(self) -> PlacementManager | None:
        if self._config.placement is None:
            return None
        shape, settings = self._topology.engine_shape, dataclasses.asdict(self._config.placement)
        path = self._claim(settings.pop("path"), "model{1}.{0.name}")
        return PlacementManager(
            layers=shape.moe_layers,
            num_model_layers=shape.num_layers,
            num_experts=shape.num_experts,
            path=path,
            **settings,
        )
