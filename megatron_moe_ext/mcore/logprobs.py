"""A step's log-probs beside the engine's: their sums, and the verdict over all ranks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_moe_ext.diagnosis import verdict
from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore.model import Topology

SUMS = ["scored", "k3", "capped_k3", "ratio", "suspects", "truncated"]
_SHARED_TOKENS, _WINDOW = 2**15, 256  # of all ranks together, and of one sample


class _Row(NamedTuple):
    name: str
    trainer: np.ndarray
    engine: np.ndarray


class Logprobs:
    """What this rank was given. Nothing waits for the device before `sums`."""

    def __init__(self) -> None:
        self._given: list[tuple[Sequence[str], list[int], Tensor]] = []
        self._rows: list[_Row] = []
        self.truncated = False

    def add(self, trainer: Any, engine: Any, mask: Any, names: Sequence[str]) -> None:
        sides = [
            list(map(torch.as_tensor, side)) for side in (trainer, engine, mask) if side is not None
        ]
        shapes = [[tuple(row.shape) for row in side] for side in sides]
        if shapes.count(shapes[0]) < len(shapes) or any(len(shape) != 1 for shape in shapes[0]):
            raise MoeExtError(
                f"The log-probs and their mask have the shapes {shapes!r:.200}. Pass each as "
                "[samples, tokens], or as a list with one sequence for each sample."
            )
        if sides[0]:
            device = sides[0][0].device
            flat = [
                torch.cat(side).detach().to(device, torch.float32, non_blocking=True)
                for side in sides
            ]
            self._given.append((names, [size for [size] in shapes[0]], torch.stack(flat)))

    def sums(self, max_k3: float) -> dict[str, float]:
        while self._given:
            names, sizes, values = self._given.pop(0)
            rows = np.split(values.cpu().numpy().astype(float), np.cumsum(sizes)[:-1], axis=1)
            for name, row in zip(names, rows, strict=True):
                self._rows.append(_Row(name, *(row if len(row) == 2 else row[:2, row[2] != 0])))
        if not self._rows:
            return {}
        trainer, engine, row = _joined(self._rows)
        valid = verdict.are_logprobs(trainer) & verdict.are_logprobs(engine)
        gap, capped = (
            np.clip(trainer - engine, -20, 20)[valid],
            verdict.capped_k3(trainer, engine)[valid],
        )
        self._suspects = {
            *verdict.wrong_rollouts(capped, row[valid], max_k3),
            *row[~valid].tolist(),
        }
        sums = len(gap), (np.expm1(gap) - gap).sum(), capped.sum(), np.exp(gap).sum()
        return dict(zip(SUMS, (*sums, len(self._suspects), self.truncated), strict=True))

    def findings(
        self, sums: dict[str, float], topology: Topology, max_k3: float, first: bool
    ) -> list[Finding[str]]:
        """Collective, given all ranks' `sums`. `first` says that no weights can be stale yet."""
        found = [verdict.TRUNCATED] if sums["truncated"] else []
        high = sums["suspects"] > 0 or sums["capped_k3"] > max_k3 * sums["scored"]
        if not high and not sums["ratio"] < verdict.LEAST_RATIO * sums["scored"]:
            return found
        everyones = topology.everyones(self._excerpts(topology, high))
        # CP ranks may all hold whole samples.
        rows = list({(r.name, r.engine.tobytes()): r for some in everyones for r in some}.values())
        judged = verdict.in_step(*_joined(rows), max_k3, first)
        names = dict(enumerate(row.name for row in rows))
        measured = any(item.cause == "truncation" for item in judged)
        return [item._named(names) for item in judged] + found * (not measured)

    def _excerpts(self, topology: Topology, worst: bool) -> list[_Row]:
        """This rank's suspects first, then other samples, each by one window of its tokens."""
        count = math.ceil(_SHARED_TOKENS / _WINDOW / topology.groups.dp_cp.size())
        order = sorted(range(len(self._rows)), key=lambda number: number not in self._suspects)
        excerpts = []
        for name, trainer, engine in (self._rows[number] for number in order[:count]):
            blocks = np.bincount(
                np.arange(len(engine)) // _WINDOW, verdict.capped_k3(trainer, engine), 1
            )
            start = int(blocks.argmax()) * _WINDOW if worst else 0
            excerpts.append(
                _Row(name, *(side[start : start + _WINDOW] for side in (trainer, engine)))
            )
        return excerpts


def _joined(rows: list[_Row]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`[tokens]` each: the trainer's, the engine's and the number of their row."""
    _, trainer, engine = zip(*rows, strict=True)
    numbers = np.arange(len(rows)).repeat(list(map(len, engine)))
    return np.concatenate(trainer), np.concatenate(engine), numbers
