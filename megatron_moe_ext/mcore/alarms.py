"""From a step's counts to its findings, and from those to an error or a warning.

Every rank sees the same counts, and so makes the same collective calls and raises the same error.
Ranks exchange expert ids only in a step whose counts show a fall.

Shapes: M MoE layers of the model, C layer rows of the routes, K top-k, W tokens of an excerpt.
"""

import collections
import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist

from megatron_moe_ext.config import Config
from megatron_moe_ext.diagnosis import agreement, gaps
from megatron_moe_ext.diagnosis.causes import Case
from megatron_moe_ext.diagnosis.finding import Finding, FindingError
from megatron_moe_ext.diagnosis.rules import Rules
from megatron_moe_ext.diagnosis.tokens import wrong_tokens
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.mcore.batch import to_device
from megatron_moe_ext.mcore.model import Topology, route_columns
from megatron_moe_ext.mcore.report import Totals
from megatron_moe_ext.mcore.step import Forward, Step

_WINDOW = 256  # tokens of each sample that is tested for a cause
_HISTORY = 16  # steps
# Without a step, a forward may hold failed samples alone. So many in a row are no bad luck.
_FAILED_IN_A_ROW = 256
Samples = dict[int, tuple[Forward, int]]  # by number in the step: a forward, and the place in it


class Alarms:
    def __init__(self, topology: Topology, config: Config) -> None:
        self._config, self._shape = config, topology.engine_shape
        self._history: collections.deque[np.ndarray] = collections.deque(maxlen=_HISTORY)
        self._may_fail = 1  # until routes have come at all
        self._first = True  # until log-probs have been compared

    def findings(
        self, step: Step, number: int, totals: Totals, device: torch.device
    ) -> list[Finding[str]]:
        """Those that stop the step come first. Collective."""
        topology, config = step.topology, self._config
        if totals.sums["wrong_tokens"]:
            mine = [token for listed in step.wrong_tokens for token in listed()]
            return [wrong_tokens(token for some in topology.everyones(mine) for token in some)]
        if totals.sums["faults"]:
            raise MoeExtError(topology.first_error(next((m for f, m in step.faults if f), None)))
        _require_one_layout(totals)
        found = self._of_routes(step, totals, device) if totals.sums["replays"] else []
        if totals.sums["scored"] or totals.sums["suspects"]:
            first = self._first and number <= 1  # a resumed run may restore stale rollouts
            found += step.logprobs.findings(totals.sums, topology, config.max_k3, first)
            self._first = False
        found = [item for item in found if item.cause not in config.ignored_causes]
        found.sort(key=lambda item: not item.stops)
        return [replace(item, stops=item.stops or config.strict) for item in found]

    def _of_routes(self, step: Step, totals: Totals, device: torch.device) -> list[Finding[str]]:
        dp, forwards = step.topology.groups.dp, step.counted.forwards
        first = dp.rank() * len(totals.gaps) // dp.size()
        samples = {first + f.first + i: (f, i) for f in forwards for i in range(len(f.samples))}
        found = self._disagreeing(step, totals, samples, device) + self._missing(step, totals)
        if not found:
            return []
        shared = step.topology.everyones({n: f.names[i] for n, (f, i) in samples.items()})
        names = {number: name for some in shared for number, name in some.items()}
        return [item._named(names) for item in found]

    def _missing(self, step: Step, totals: Totals) -> list[Finding[int]]:
        if (limit := self._config.max_fallback_fraction) == 1:
            return []
        absent, cells = totals.missing[:, 0].sum(axis=0)
        if absent < cells:
            self._may_fail = _FAILED_IN_A_ROW
        elif totals.sums["failed"]:
            self._may_fail -= len(totals.gaps)
            if self._may_fail < 0 or not step.implicit:
                return [gaps.NO_ROUTES]
        return gaps.find_gaps(totals.missing[:, 1], totals.gaps, self._shape.moe_layers, limit)

    def _disagreeing(
        self, step: Step, totals: Totals, samples: Samples, device: torch.device
    ) -> list[Finding[int]]:
        counts = totals.agreement
        if not self._config.min_agreement or not counts.layers.any():
            return []
        rules, found = Rules(self._shape, self._config.min_agreement, self._history), []
        if chosen := rules.worth_testing(counts):
            cases = _cases(step, counts, {n: samples[n] for n in chosen if n in samples}, device)
            found = rules.explain(cases, counts, replayed=True)
        # A step that repeats the recording's arithmetic shows nothing of the model's rounding.
        if not (found or step.implicit) and agreement.share(counts.layers) < 0.999:
            self._history.append(counts.by_layer)
        return found


def announce(findings: list[Finding[str]], step: Step, number: int) -> None:
    """Raise on every rank if a finding stops the step. Otherwise one rank prints each."""
    if findings and findings[0].stops:
        cause, others = findings[0].cause, ", ".join(found.cause for found in findings[1:])
        way_out = f" To go on regardless, add {cause} to ignored_causes."
        raise FindingError(
            f"Step {number} was stopped before its update. {findings[0]}"
            + f" Also found: {others}." * bool(others)
            + way_out * (cause != "wrong_tokens"),
            findings,
        )
    for found in findings if step.topology.is_first_rank else ():
        warnings.warn(f"Step {number} goes on. {found}", MoeExtWarning, stacklevel=2)


def _require_one_layout(totals: Totals) -> None:
    sums = totals.sums
    if not sums["least"] - 0.5 < sums["found"] < sums["most"] + 0.5:
        raise MoeExtError(
            f"The routers got {sums['found'] / sums['most']:.1%} of the tokens in this step's "
            "sequences. Give all CP and TP ranks the same sequences, and let their token_index "
            "hold each token exactly once."
        )
    if len(set(totals.layouts.tolist()) - {0}) > 1:
        raise MoeExtError(
            "The pipeline's stages replayed different sequences, or laid them out differently. "
            "Give every stage the same samples. If a stage gets no input_ids and the batch has "
            "left padding or a contiguous CP split, pass token_index."
        )


@dataclass(frozen=True)
class _Excerpt:
    start: int
    width: int  # C
    columns: list[int]  # [M]


def _cases(step: Step, counts: agreement.Counts, mine: Samples, device: torch.device) -> list[Case]:
    """The worst stretch of each of every rank's samples `mine`, with all its layers."""
    topology, offered = step.topology, {}
    shape, layers = topology.shape, len(topology.shape.moe_layers)
    for number, (forward, i) in mine.items():
        sample, worst = forward.samples[i], counts.wrong[number].argmax()
        assert sample.routes is not None
        ids, [columns] = sample.routes.expert_ids, route_columns([sample.routes], topology)
        parts = agreement.parts_of(ids, sample.prompt_length, np.arange(len(ids)))
        middle = int(np.median(inside)) if len(inside := np.flatnonzero(parts == worst)) else 0
        start = max(min(middle - _WINDOW // 2, len(ids) - _WINDOW), 0)
        offered[number] = _Excerpt(start, ids.shape[1], columns)
    excerpts = {n: e for some in topology.everyones(offered) for n, e in some.items()}

    # The trainer's M layers, then the engine's C rows. Collectives have no int16.
    ids = np.full((len(excerpts), _WINDOW, layers + shape.num_layers, shape.topk), -1, np.int32)
    places = dict(zip(excerpts, ids, strict=True))
    first = topology.groups.dp.rank() * len(counts.samples) // topology.groups.dp.size()
    for forward in (forward for forward in step.counted.forwards if forward.own is not None):
        for i, rows, positions in forward.rows.sequences:
            if (number := first + forward.first + i) in excerpts:
                _fill(places[number], excerpts[number].start, forward, i, rows, positions, layers)
    shared = to_device(ids, device)
    for group in topology.all_ranks:
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=group)
    cases = (
        Case.of(n, 0, e.columns, both[:, layers : layers + e.width], both[:, :layers], e.start)
        for (n, e), both in zip(excerpts.items(), shared.cpu().numpy(), strict=True)
    )
    return sorted((case for case in cases if case.counted.any()), key=lambda case: case.number)


def _fill(
    excerpt: np.ndarray,
    start: int,
    forward: Forward,
    i: int,
    rows: np.ndarray,
    positions: np.ndarray,
    layers: int,
) -> None:
    """Write what this chunk knows of its sample `i` into `excerpt` `[W, M + C, K]`."""
    routes = forward.samples[i].routes
    assert forward.own is not None and routes is not None
    engine = routes.expert_ids[start : start + _WINDOW]
    place = excerpt[: len(engine), layers : layers + engine.shape[1]]
    np.maximum(place, engine, out=place)  # a recording holds only its own chunk's layers
    inside = (start <= positions) & (positions < start + _WINDOW)
    own = forward.own.numpy()[:, :, rows[inside]].transpose(2, 0, 1)
    excerpt[np.ix_(positions[inside] - start, forward.ordinals)] = own
