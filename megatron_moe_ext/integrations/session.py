"""What every integration does with the model that is being trained: R3, R2 or no replay.

R3 replays the inference engine's routes. R2 records the trainer's own while it scores the rollouts,
and replays those in training.
"""

from __future__ import annotations

import functools
import statistics
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

import megatron_moe_ext as ext
from megatron_moe_ext.errors import naming
from megatron_moe_ext.integrations.trainer import Call, Trainer

MicroBatches = list[list[ext.Sample]]
_DOING = {
    "R3": "replays the engine's routes (R3)",
    "R2": "replays the routes of the scoring pass (R2)",
    None: "counts expert load and replays nothing",
}
# With no replay, these would read as a run that has lost its routes.
_OF_REPLAY = ("moe/agreement", "moe/fallback", "moe/proved", "moe/known", "moe/skipped")
_sessions: weakref.WeakKeyDictionary[Any, Session | None] = weakref.WeakKeyDictionary()
_stepping: list[Session] = []


def sample(tokens: Any, ids: Any, **facts: Any) -> ext.Sample:
    """`ids` is `[tokens or tokens - 1, layers, topk]`, a `Routes` or None. It is not copied."""
    if ids is not None and not isinstance(ids, ext.Routes):
        with naming(facts.get("name") or "A sample"):
            ids = ext.Routes(ids, num_tokens=len(tokens), copy=False)
    # A policy's loss is on log-probs, and the last token's output predicts nothing.
    facts.setdefault("last_loss", max(len(tokens) - 1, 0))
    return ext.Sample(tokens, routes=ids, **facts)


def with_routes(samples: list[ext.Sample], routes: list[ext.Routes]) -> list[ext.Sample]:
    return [replace(item, routes=own) for item, own in zip(samples, routes, strict=True)]


def last_set(mask: Any) -> int:
    """The last position that a 1-D tensor marks, or -1."""
    return int(np.flatnonzero(mask.cpu().numpy()).max(initial=-1))


def compare_logprobs(*logprobs: Any, **options: Any) -> None:
    """For a hook on a loss, which other models than the policy may reach too."""
    for session in _stepping:
        session.moe.compare_logprobs(*logprobs, **options)


def take_over(trainer: Trainer, module: str) -> None:
    """For a trainer whose `module` runs Megatron's schedules for more models than the policy."""
    trainer.on(
        f"{module}:get_forward_backward_func", lambda _: ext.apply_patches(auto_attach=False)
    )


def session_of(trainer: Trainer, chunks: Sequence[Any], mode: str | None) -> Session | None:
    """None for a model without experts. The first call attaches the model, and is collective."""
    if chunks[0] not in _sessions:
        import torch.distributed as dist

        configs = (getattr(part, "config", None) for part in chunks[0].modules())
        sparse = any(getattr(config, "num_moe_experts", None) for config in configs)
        _sessions[chunks[0]] = Session(trainer, chunks, mode) if sparse else None
        if dist.get_rank() == 0:
            doing = _DOING[mode] if sparse else "has nothing to do, as the model has no experts"
            # Not through logging, which each trainer filters in its own way.
            line = f"megatron-moe-ext is active in {trainer.name}. It {doing}."
            print(line, file=sys.stderr, flush=True)
    return _sessions[chunks[0]]


class Session:
    """One policy model in one trainer."""

    def __init__(self, trainer: Trainer, chunks: Sequence[Any], mode: str | None) -> None:
        self._trainer, self.mode = trainer, mode
        # The model owns its handle, and must not be kept alive from here.
        self.moe: ext.MoeHandle = weakref.proxy(ext.attach(chunks, replay=mode is not None))
        self._metrics: list[dict[str, float]] = []

    @contextmanager
    def step(
        self, batches: MicroBatches, scoring: bool, token_index: list[Any] | None = None
    ) -> Iterator[ext.StepReport]:
        """Around the forwards of these micro-batches. R2's `scoring` pass records their routes."""
        record = self.mode == "R2" and scoring
        replay = self.mode is not None and not record
        has_routes = any(item.routes for batch in batches for item in batch)
        if replay and not has_routes:
            remedy = self._trainer.fact(f"remedy.{self.mode}")
            raise ext.MoeExtError(f"{self.mode} is on, but the batch has no routes. {remedy}")
        if has_routes and not replay:
            warnings.warn(
                f"{self._trainer.name}'s batch has the engine's routes, but R3 is off, so they are "
                "not replayed. Turn R3 on, or stop the engine returning routes.",
                ext.MoeExtWarning,
                stacklevel=1,  # so that it is shown once
            )
        options: dict[str, Any] = dict(replay=replay, record=record, token_index=token_index)
        with self.moe.step(batches, **options) if batches else self.moe.step() as report:
            _stepping.append(self)
            try:
                yield report
            finally:
                _stepping.pop()

    def run(
        self,
        schedule: Call,
        batches: MicroBatches,
        scoring: bool = False,
        token_index: list[Any] | None = None,
        **arguments: Any,
    ) -> Any:
        """Call one of Megatron's schedules as a step."""
        with self.step(batches, scoring, token_index) as report:
            result = schedule(**arguments)
        if not arguments.get("forward_only"):
            self._metrics.append(report.metrics())
        return result

    @contextmanager
    def around_schedules(self, module: str, run: Callable[..., Any]) -> Iterator[None]:
        """Inside this block, the trainer's `module` calls `run(schedule, **arguments)` instead."""
        names, calls = vars(sys.modules[module]), []
        get = names["get_forward_backward_func"]

        def replacement(*args: Any, **kwargs: Any) -> Call:
            calls.append(schedule := get(*args, **kwargs))
            return functools.partial(run, schedule)

        names["get_forward_backward_func"] = replacement
        try:
            yield
        finally:
            names["get_forward_backward_func"] = get
        if not calls:
            raise self._trainer.moved(f"{module} no longer runs Megatron's schedule")

    def recorded(self) -> list[list[ext.Routes]]:
        """By micro-batch, if the last step was R2's scoring pass."""
        return report.recorded if (report := self.moe.last_report) else []

    def take_metrics(self) -> dict[str, float]:
        """The means over the training steps since the last call."""
        steps, self._metrics = self._metrics, []
        keys = dict.fromkeys(key for step in steps for key in step)
        means = {key: statistics.fmean(s[key] for s in steps if key in s) for key in keys}
        replayed = self.mode or means.get("moe/replayed_fraction")  # as a user's script may
        unused = () if replayed else _OF_REPLAY + ("moe/findings",) * ("moe/k3" not in means)
        return {key: value for key, value in means.items() if not key.startswith(unused)}
