"""What every integration does with the model that is being trained: R3, R2 or no replay.

R3 replays the inference engine's routes. R2 records the trainer's own while it scores the rollouts,
and replays those in training.
"""

from __future__ import annotations

import collections
import functools
import statistics
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import megatron_moe_ext as ext
from megatron_moe_ext.integrations.trainer import Call, Trainer

_DOING = {
    "R3": "replays the engine's routes (R3)",
    "R2": "replays the routes of the scoring pass (R2)",
    None: "counts expert load and replays nothing",
}
_policies: weakref.WeakKeyDictionary[Any, Policy | None] = weakref.WeakKeyDictionary()


@dataclass
class MicroBatch:
    lengths: list[int]
    routes: list[ext.Routes | None] | None = None
    token_index: Any = None
    # For the diagnosis: where each sample's generation starts, and what the trainer calls it.
    prompt_lengths: list[int] | None = None
    names: list[str] | None = None
    # What R2's scoring pass found, by model chunk. Training replays it if there are no `routes`.
    recorded: dict[Any, list[ext.Routes]] = field(default_factory=dict)

    @classmethod
    def of(cls, lengths: list[int], ids: Sequence[Any] | None, **more: Any) -> MicroBatch:
        """`ids` holds each sample's `[tokens or tokens - 1, layers, topk]`, or None."""
        if ids is None:
            return cls(lengths, **more)
        names = more.get("names") or [f"Sequence {i} of a micro-batch" for i in range(len(ids))]
        routes = [_routes(*sample) for sample in zip(ids, lengths, names, strict=True)]
        return cls(lengths, routes, **more)


def _routes(ids: Any, length: int, name: str) -> ext.Routes | None:
    try:
        return None if ids is None else ext.Routes(ids, num_tokens=length)
    except ext.MoeExtError as error:
        raise ext.MoeExtError(f"{name}: {error}") from None


def take_over(trainer: Trainer, module: str) -> None:
    """For a trainer whose `module` runs Megatron's schedules for more models than the policy."""
    trainer.on(
        f"{module}:get_forward_backward_func", lambda _: ext.apply_patches(auto_attach=False)
    )


def policy_of(trainer: Trainer, chunks: Sequence[Any], mode: str | None) -> Policy | None:
    """None for a model without experts. The first call attaches the model, and is collective."""
    if chunks[0] not in _policies:
        import torch.distributed as dist

        configs = (getattr(part, "config", None) for part in chunks[0].modules())
        sparse = any(getattr(config, "num_moe_experts", None) for config in configs)
        _policies[chunks[0]] = Policy(trainer, chunks, mode) if sparse else None
        if dist.get_rank() == 0:
            doing = _DOING[mode] if sparse else "has nothing to do, as the model has no experts"
            # Not through logging, which each trainer filters in its own way.
            line = f"megatron-moe-ext is active in {trainer.name}. It {doing}."
            print(line, file=sys.stderr, flush=True)
    return _policies[chunks[0]]


class Policy:
    def __init__(self, trainer: Trainer, chunks: Sequence[Any], mode: str | None) -> None:
        self._trainer, self._mode = trainer, mode
        # The model owns its handle, and must not be kept alive from here.
        self.moe: ext.MoeHandle = weakref.proxy(ext.attach(chunks, replay=mode is not None))
        self._metrics: list[dict[str, float]] = []

    def routing(
        self, batch: MicroBatch, chunk: Any, scoring: bool
    ) -> AbstractContextManager[list[ext.Routes]]:
        """The block around one forward. It yields the routes if it records them."""
        if batch.routes and self._mode != "R3" and (scoring or self._mode is None):
            doing = "replays them as R3 would" if self._mode else "replays nothing"
            warnings.warn(
                f"{self._trainer.name}'s batch has the engine's routes, but R3 is off, and "
                f"megatron-moe-ext {doing}. Turn R3 on, or stop the engine returning routes.",
                ext.MoeExtWarning,
                stacklevel=1,  # so that it is shown once
            )
        if self._mode is None:
            return self.moe.live(batch.lengths, token_index=batch.token_index)
        if self._mode == "R2" and scoring and batch.routes is None:
            return self._recording(batch, chunk)
        if routes := batch.routes or batch.recorded.get(chunk):
            return self.moe.replay(
                routes,
                token_index=batch.token_index,
                lengths=batch.lengths,
                prompt_lengths=batch.prompt_lengths,
                names=batch.names,
            )
        remedy = self._trainer.remedies[self._mode]
        raise ext.MoeExtError(f"{self._mode} is on, but the batch has no routes. {remedy}")

    @contextmanager
    def _recording(self, batch: MicroBatch, chunk: Any) -> Iterator[list[ext.Routes]]:
        with self.moe.record(batch.lengths, token_index=batch.token_index) as recorded:
            batch.recorded[chunk] = recorded
            yield recorded

    @contextmanager
    def steering(
        self,
        module: str,
        describe: Callable[[dict[str, Any]], list[MicroBatch]] | None = None,
        scoring: bool = False,
    ) -> Iterator[None]:
        """Make a step of each schedule that the trainer's `module` runs inside this block.

        `describe` gets the schedule's arguments, and returns its micro-batches in their order.
        """
        names, runs = vars(sys.modules[module]), []
        get = names["get_forward_backward_func"]

        def run(schedule: Call, **arguments: Any) -> Any:
            runs.append(schedule)
            batches = describe(arguments) if describe else []
            return self.run(schedule, batches, scoring, **arguments)

        names["get_forward_backward_func"] = lambda *a, **kw: functools.partial(run, get(*a, **kw))
        try:
            yield
        finally:
            names["get_forward_backward_func"] = get
        if not runs:
            raise self._trainer.moved(f"{module} no longer runs Megatron's schedule")

    def run(
        self,
        schedule: Call,
        batches: Sequence[MicroBatch] = (),
        scoring: bool = False,
        **arguments: Any,
    ) -> Any:
        """Call one of Megatron's schedules as a step. Each chunk meets the `batches` in order."""
        stock, calls = arguments["forward_step_func"], collections.Counter[Any]()

        def forward_step(data: Any, chunk: Any, *args: Any, **kwargs: Any) -> Any:
            calls[chunk] += 1
            with self.routing(batches[calls[chunk] - 1], chunk, scoring):
                return stock(data, chunk, *args, **kwargs)

        if batches:
            arguments["forward_step_func"] = forward_step
        ahead = [routes for batch in batches if (routes := batch.routes or _only(batch.recorded))]
        with self.moe.step(ahead) as report:
            result = schedule(**arguments)
        if not arguments.get("forward_only"):
            self._metrics.append(report.metrics())
        return result

    def take_metrics(self) -> dict[str, float]:
        """The means over the training steps since the last call."""
        steps, self._metrics = self._metrics, []
        keys = steps[0] if steps else ()
        return {key: statistics.fmean(step[key] for step in steps) for key in keys}


def _only(recorded: dict[Any, list[ext.Routes]]) -> list[ext.Routes] | None:
    """A recording serves as a forecast if one chunk has all of this rank's layers."""
    return next(iter(recorded.values())) if len(recorded) == 1 else None
