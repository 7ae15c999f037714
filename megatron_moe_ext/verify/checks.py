"""The comparisons, as each rank runs them."""

import dataclasses
import faulthandler
import math
import os
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import __version__
from megatron.core.extensions.transformer_engine import HAVE_TE
from torch import Tensor

import megatron_moe_ext as ext
from megatron_moe_ext.config import BALANCING_KEYS
from megatron_moe_ext.launcher.world import from_every_rank
from megatron_moe_ext.verify import configs, model, timing
from megatron_moe_ext.verify.job import GRACE, SIZES, VPP, Job
from megatron_moe_ext.verify.scaling import Plan, scale
from megatron_moe_ext.verify.trainer import LOSS, Refused, Stopped, Trainer, training

Row = dict[str, Any]
STEPS = 3
NO_BALANCING = "No balancing"
MARGIN = 3  # the tolerance, in units of stock Megatron's noise
# Made-up routes agree with no router. Their tokens are still proved.
_REPLAY = {"min_agreement": 0}
# With these, the job's planner finds every replica worth sending.
_FORCING = dict(near_link_mb_s=10**6, far_link_mb_s=10**6, expert_gflops=1, min_balancing_gain=0)
_SENT = "moe/balancing_bytes_sent"


def plan_for(job: Job) -> Plan:
    """Refuse all of the job's unsupported settings, also those that these ranks would leave out."""
    settings, balancing = configs.checked(job.megatron), job.plugin.spare_experts_per_rank > 0
    if problems := ext.unsupported_settings(settings, balancing=balancing):
        raise ext.MoeExtError("\n".join([*problems, "Change the job's settings."]))
    job, gpu = dataclasses.replace(job, megatron=settings), torch.cuda.is_available()
    plan = scale(job, dist.get_world_size(), gpu=gpu, has_te=HAVE_TE)
    if problems := ext.unsupported_settings(settings, balancing=True):
        plan.changes[NO_BALANCING] = problems
    elif plan.job.megatron[SIZES["ep"]] == 1:
        plan.changes[NO_BALANCING] = ["It does nothing at EP=1."]
    return plan


def _errors(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> dict[str, float]:
    """The norm of each difference, over that of the wanted tensor or a usual one of its shape.

    The latter serves an expert that got next to no tokens, whose gradient is all noise.
    """
    norms, usual, errors = {}, defaultdict(list), {}
    for name, tensor in found.items():
        right = wanted[name].to(tensor.device).float()
        norms[name] = float((tensor - right).norm()), float(right.norm())
        usual[tensor.shape].append(norms[name][1])
    for name, (gap, own) in norms.items():
        error = gap / max(own, statistics.median(usual[found[name].shape]), 1e-30)
        errors[name] = math.inf if math.isnan(error) else error
    return errors


class Verification:
    """All ranks run it together. `result` is what `--json` prints."""

    def __init__(self, plan: Plan, load: np.ndarray | None, emit: Callable[..., None]) -> None:
        """`load` `[MoE layers, experts]` is the job's own, for the timed steps."""
        self._load, self._left = load, plan.changes
        self._job, self._emit, self._tolerance = plan.job, emit, math.inf
        self._wanted: dict[int, dict[str, Tensor]] = {}  # by step, on the host
        self._sent: list[float | None] = []  # by step, in the last comparison
        self.result: dict[str, Any] = dict(
            passed=False, setup={}, checks=[], tolerance=None, timing=None, not_covered=plan.changes
        )
        # The job's other keys name its own files, or would stop made-up routes.
        self._balanced = {key: getattr(plan.job.plugin, key) for key in BALANCING_KEYS} | _REPLAY
        self._balanced["spare_experts_per_rank"] = plan.job.plugin.spare_experts_per_rank or 1

    def run(self) -> None:
        """Stop at the first check that fails."""
        checks = {"reference": self._reference, "noise": self._noise, "replay": self._replay}
        checks["planted fault"] = self._planted
        checks |= {} if NO_BALANCING in self._left else {"balancing": self._balancing}
        checks |= {"timing": self._timing} if self._job.timed_steps else {}
        for name, check in checks.items():
            with self._checking(name) as row:
                check(row)
            if not self.result["checks"][-1]["passed"]:
                break
        else:
            self.result["passed"] = True
        self._emit("result", result=self.result)

    @contextmanager
    def _checking(self, name: str) -> Iterator[Row]:
        row = dict(name=name, passed=False, loss=None, gradient=None, detail="It did not finish.")
        self.result["checks"].append(row)
        self._emit("check", name=name, result=self.result)

        def give_up() -> None:
            row["detail"] = f"It hung for {self._job.timeout:g} s."
            self._emit("result", result=self.result)
            os._exit(1)

        timer = threading.Timer(self._job.timeout, give_up)
        if dist.get_rank() == 0:
            timer.start()
        # This one needs no GIL, which a kernel's host code may hold while it waits.
        faulthandler.dump_traceback_later(self._job.timeout + GRACE, exit=True, file=2)
        try:
            yield row
        except Stopped as error:
            row["detail"] = str(error)
        except Refused:
            raise
        except Exception as error:
            if name == "reference":  # none of the plugin has run yet
                raise Refused(f"Megatron itself cannot run this job: {error!r}") from error
            raise RuntimeError(f"The check '{name}' crashed.") from error
        finally:
            timer.cancel()
            faulthandler.cancel_dump_traceback_later()

    def _compare(self, row: Row, trainer: Trainer, keep: bool = False, late: bool = False) -> float:
        """Put the worst errors of all steps and ranks into `row`, and return the larger one."""
        loss, gradient, self._sent = 0.0, (0.0, ""), []
        for step in range(1 if late else STEPS):
            trainer.step(step, late=late)
            errors = _errors(trainer.results, self._wanted.get(step, trainer.results))
            loss = max(loss, errors.pop(LOSS, 0.0))
            place = f"on rank {dist.get_rank()} in step {step}"
            gradient = max(
                gradient, *((error, f"{name}, {place}") for name, error in errors.items())
            )
            if keep:
                self._wanted[step] = {k: v.to("cpu", copy=True) for k, v in trainer.results.items()}
            self._sent.append(trainer.metrics.get(_SENT))
            trainer.update(step)
        loss, (worst, where) = max(from_every_rank(loss)), max(from_every_rank(gradient))
        row.update(
            loss=loss, gradient=worst, detail=f"The worst gradient is {where}." * bool(worst)
        )
        return max(loss, worst)

    def _reference(self, row: Row) -> None:
        self.result["setup"] = _setup(self._job)
        model.start_groups(self._job, self._job.timeout + 2 * GRACE)
        with training(self._job, None) as trainer:
            finite = self._compare(row, trainer, keep=True) == 0
        row.update(passed=finite, loss=None, gradient=None)
        row["detail"] = "" if finite else f"Megatron itself gives NaN or infinity. {row['detail']}"

    def _noise(self, row: Row) -> None:
        with training(self._job, None, nudged=True) as trainer:
            self._tolerance = self.result["tolerance"] = MARGIN * self._compare(row, trainer)
        row["passed"] = 0 < self._tolerance < 1

    def _replay(self, row: Row) -> None:
        with training(self._job, _REPLAY) as trainer:  # the next checks compare with this one
            row["passed"] = self._compare(row, trainer, keep=True) < self._tolerance

    def _planted(self, row: Row) -> None:
        with training(self._job, _REPLAY) as trainer:
            row["passed"] = self._compare(row, trainer, late=True) > self._tolerance
        if not row["passed"]:
            row["detail"] = "Routes that were one token late went unseen, so nothing is proved."

    def _balancing(self, row: Row) -> None:
        try:
            with training(self._job, self._balanced | _FORCING) as trainer:
                row["passed"] = self._compare(row, trainer) < self._tolerance
        except Refused as error:
            if self._job.plugin.spare_experts_per_rank:
                raise
            self._left[NO_BALANCING] = [str(error)]  # which this job has not asked for
            self.result["checks"].remove(row)
        if not all(self._sent) and NO_BALANCING not in self._left:
            row.update(passed=False, detail="A step made no replica, so nothing is proved.")

    def _timing(self, row: Row) -> None:
        modes = {"stock": None, "replayed": _REPLAY}
        modes |= {} if NO_BALANCING in self._left else {"balanced": self._balanced}
        self.result["timing"] = timing.side_by_side(self._job, modes, self._load)
        row.update(passed=True, detail="")


def _setup(job: Job) -> dict[str, object]:
    config, gpu = model.transformer_config(job.megatron), torch.cuda.is_available()
    dispatcher = config.moe_token_dispatcher_type
    return {
        "plugin": ext.__version__,
        "megatron-core": __version__,
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name() if gpu else "CPU",
        "ranks": dist.get_world_size(),
        **{short: job.megatron[key] for short, key in reversed(SIZES.items())},
        "vpp": job.megatron.get(VPP, 1),
        "layers": config.transformer_impl,
        "dispatcher": config.moe_flex_dispatcher_backend if dispatcher == "flex" else dispatcher,
        "precision": job.megatron["params_dtype"] + f"+fp8-{config.fp8_recipe}" * bool(config.fp8),
        "recompute": config.recompute_granularity or "none",
        "experts": config.num_moe_experts,
        "tokens": job.tokens,
    }
