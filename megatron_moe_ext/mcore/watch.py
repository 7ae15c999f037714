"""The diagnosis inside a step. Its counts say where to look, and only then do ranks share ids.

Shapes: M MoE layers of the model, L of one chunk, C layer rows of the routes, K experts per token,
R router rows, W tokens of an excerpt.
"""

import collections
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from megatron_moe_ext.diagnosis import agreement
from megatron_moe_ext.diagnosis.agreement import Counts, Lows
from megatron_moe_ext.diagnosis.causes import Case, Finding
from megatron_moe_ext.diagnosis.explain import explain
from megatron_moe_ext.mcore.batch import to_device
from megatron_moe_ext.mcore.model import Topology, route_columns
from megatron_moe_ext.mcore.step import Replayed, Step

_EXAMINED, _WINDOW = 16, 256  # samples, and tokens of each
_HISTORY = 16  # steps
# So small a fall is no alarm, but it is worth testing for a cause, such as a few moved experts.
_CURIOUS_MARGIN, _FIRST_EXPECTATION = 0.07, 0.97


@dataclass(frozen=True)
class _Excerpt:
    start: int
    width: int  # C
    columns: list[int]  # [M]


class Watch:
    """Every rank sees the same counts, and so makes the same collective calls."""

    def __init__(self, topology: Topology, floor: float) -> None:
        self._topology, self._floor = topology, max(topology.everyones(floor))
        self._history: collections.deque[np.ndarray] = collections.deque(maxlen=_HISTORY)

    @property
    def active(self) -> bool:
        return self._floor > 0

    def findings(self, step: Step, counts: Counts, device: torch.device) -> list[Finding]:
        """Collective. A finding has `samples`, their names, in place of `rollouts`."""
        if not self.active or not counts.layers.any():
            return []
        judge = partial(agreement.find_lows, floor=self._floor, history=self._history)
        lows, findings = judge(counts), []
        usual = np.nan_to_num(agreement.usual_agreement(self._history), nan=_FIRST_EXPECTATION)
        if lows or counts.layers_below(usual, _CURIOUS_MARGIN).any():
            first = self._topology.groups.dp.rank() * step.samples_per_rank
            mine = {
                first + batch.first + i: (batch, i)
                for batch in step.replayed
                for i in range(len(batch.routes))
            }
            cases = self._cases(step, counts, _chosen(counts, lows), mine, device)
            findings = explain(cases, counts, judge, self._topology.engine_shape, replayed=True)
            if findings:
                shared = self._topology.everyones({n: b.names[i] for n, (b, i) in mine.items()})
                names = {number: name for some in shared for number, name in some.items()}
                findings = [_for_step(found, names, counts) for found in findings]
        # A step that repeats the recording's arithmetic shows nothing of the model's rounding.
        if not findings and agreement.share(counts.layers) < 0.999:
            self._history.append(counts.by_layer)
        return findings

    def _cases(
        self,
        step: Step,
        counts: Counts,
        chosen: list[int],
        mine: dict[int, tuple[Replayed, int]],
        device: torch.device,
    ) -> list[Case]:
        """The worst stretch of each chosen sample, with all its layers."""
        shape, layers = self._topology.shape, len(self._topology.shape.moe_layers)
        wrong = np.diff(counts.samples).reshape(len(counts.samples), -1)  # [N, parts]
        offered = {n: self._excerpt(*mine[n], wrong[n].argmax()) for n in chosen if n in mine}
        excerpts = {n: e for some in self._topology.everyones(offered) for n, e in some.items()}

        # The trainer's M layers, then the engine's C rows. Collectives have no int16.
        ids = np.full((len(excerpts), _WINDOW, layers + shape.num_layers, shape.topk), -1, np.int32)
        places = dict(zip(excerpts, ids, strict=True))
        first = self._topology.groups.dp.rank() * step.samples_per_rank
        for batch in (batch for batch in step.replayed if batch.own is not None):
            for i, rows, positions in batch.rows.sequences:
                if (number := first + batch.first + i) in excerpts:
                    _fill(places[number], excerpts[number].start, batch, i, rows, positions, layers)
        shared = to_device(ids, device)
        for group in self._topology.all_ranks:
            dist.all_reduce(shared, dist.ReduceOp.MAX, group=group)
        cases = (
            Case.of(n, 0, e.columns, both[:, layers : layers + e.width], both[:, :layers], e.start)
            for (n, e), both in zip(excerpts.items(), shared.cpu().numpy(), strict=True)
        )
        return sorted((case for case in cases if case.counted.any()), key=lambda case: case.number)

    def _excerpt(self, batch: Replayed, i: int, part: int) -> _Excerpt:
        ids = batch.routes[i].expert_ids
        parts = agreement.parts_of(ids, batch.prompt_lengths[i], np.arange(len(ids)))
        inside = np.flatnonzero(parts == part)
        middle = int(np.median(inside)) if len(inside) else 0
        start = max(min(middle - _WINDOW // 2, len(ids) - _WINDOW), 0)
        [columns] = route_columns([batch.routes[i]], self._topology)
        return _Excerpt(start, ids.shape[1], columns)


def _chosen(counts: Counts, lows: Lows) -> list[int]:
    """The samples that disagree most, and ordinary ones too: the worst may all be loops."""
    wrong = np.diff(counts.samples).sum(axis=(1, 2, 3))
    pool = np.array(lows.samples) if lows.samples else np.flatnonzero(wrong)
    worst = pool[np.argsort(-wrong[pool], kind="stable")[: _EXAMINED // 2]]
    others = np.setdiff1d(np.flatnonzero(counts.samples.any(axis=(1, 2, 3))), worst)
    places = np.linspace(0, len(others) - 1, min(_EXAMINED - len(worst), len(others)), dtype=int)
    return [*worst.tolist(), *others[places].tolist()]


def _for_step(found: Finding, names: dict[int, str], counts: Counts) -> Finding:
    """A cause is proved on excerpts, so add where the whole samples disagree."""
    members = found.pop("rollouts")
    quarters = agreement.shares(counts.samples[members].sum(axis=0)[:, : agreement.QUARTERS])
    known = [", ".join(f"{q:.0%}" for q in row if q >= 0) for row in quarters]
    profile = " and then ".join(filter(None, known))
    evidence = found["evidence"] + f" By quarter, these samples agree in {profile}." * bool(profile)
    return found | {"samples": [names[number] for number in members], "evidence": evidence}


def _fill(
    excerpt: np.ndarray,
    start: int,
    batch: Replayed,
    i: int,
    rows: np.ndarray,
    positions: np.ndarray,
    layers: int,
) -> None:
    """Write what this chunk knows of its sample `i` into `excerpt` `[W, M + C, K]`."""
    assert batch.own is not None
    engine = batch.routes[i].expert_ids[start : start + _WINDOW]
    place = excerpt[: len(engine), layers : layers + engine.shape[1]]
    np.maximum(place, engine, out=place)  # a recording holds only its own chunk's layers
    inside = (start <= positions) & (positions < start + _WINDOW)
    own = batch.own.numpy()[:, :, rows[inside]].transpose(2, 0, 1)
    excerpt[np.ix_(positions[inside] - start, batch.ordinals)] = own
