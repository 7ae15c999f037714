"""From counts of agreement to findings: where it is too low, why, and whether that ends the step.

Routes that belong to their tokens keep most of their overlap, whatever has happened to the weights.
So low agreement is only a finding. A stop needs overlap near chance, or a fault that can be undone.

Shapes: M MoE layers, P parts of a segment.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from megatron_moe_ext.diagnosis import causes
from megatron_moe_ext.diagnosis.agreement import (
    PROMPT_MARGIN,
    QUARTERS,
    Counts,
    ends,
    share,
    shares,
)
from megatron_moe_ext.diagnosis.causes import LOW, Case, layer_counts
from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.models.shape import ModelShape

# How far agreement may lie below that of its peers, as a share of the range above chance.
_STEP_MARGIN, _LAYER_MARGIN, _PART_MARGIN, _SAMPLE_MARGIN = 0.15, 0.25, 0.25, 0.35
# So small a fall is no finding, but it is worth testing for a cause, such as a few moved experts.
_CURIOUS_MARGIN, _FIRST_EXPECTATION = 0.07, 0.97
_NEAR_CHANCE = 0.15
_EXAMINED = 16  # samples
_REMEDIES = {
    "stale_prefix": causes.RESET_CACHE,
    "weights": "The engine and the trainer seem to hold different weights. Check that the last "
    "weight update reached every engine, its experts included, and that both use the same router "
    "settings. Rollouts from a much older policy look the same.",
    "one_layer": "Check how the engine captures this layer's routes, and that the weight update "
    "includes its router and expert bias.",
    "wrong_sample": "These routes seem to belong to other tokens. Check what reorders, filters, "
    "cuts, pads or tokenizes the samples again between the engine and the trainer.",
    "unknown": "Check that each sample has its own routes, in the batch's order and layout, and "
    "that the engine has the trainer's weights and router settings. Then compare tensor dumps.",
}


@dataclass(frozen=True)
class Lows:
    """Where a count is too low. False if it is nowhere."""

    overall: bool
    layers: np.ndarray  # [M] bool
    part: bool  # a segment or a part of one, over all samples
    samples: list[int]  # those that stand out from the others

    @property
    def layer(self) -> int | None:
        return int(self.layers.argmax()) if self.layers.any() else None

    @property
    def widespread(self) -> bool:
        return self.overall or self.layer is not None or self.part

    def __bool__(self) -> bool:
        return self.widespread or bool(self.samples)


def near_chance(counts: Counts) -> Lows:
    """Where the overlap shows, beyond doubt, that the routes are those of other tokens."""
    by_chance = counts.overlap_by_chance
    if not len(counts.seen):
        return Lows(False, np.zeros(len(by_chance), bool), False, [])
    layers = counts.is_foreign(counts.layers.sum(axis=1), by_chance, layers=1)
    pooled = counts.is_foreign(counts.pieces.sum(axis=0), by_chance[counts.seen].mean())
    samples = counts.is_foreign(counts.pieces, by_chance[counts.seen].mean()).any(axis=1)
    return Lows(bool(pooled[0]), layers, bool(pooled.any()), np.flatnonzero(samples).tolist())


@dataclass(frozen=True)
class Rules:
    """`floor` is the least overall agreement. `history` holds `by_layer` of earlier sound steps."""

    shape: ModelShape
    floor: float
    history: Sequence[np.ndarray] = ()

    @property
    def _usual(self) -> np.ndarray | float:
        """`[M]`: each layer's lowest so far, which allows for off-policy steps."""
        return np.fmin.reduce(np.array(self.history)) if self.history else math.nan

    def lows(self, counts: Counts) -> Lows:
        """Where agreement is lower than rounding and drift explain."""
        by_layer, seen = counts.by_layer, counts.seen
        if not len(seen) or not counts.samples.any():
            return Lows(False, np.zeros(len(by_layer), bool), False, [])
        # Rounding wears agreement down layer by layer, where a fault makes a cliff.
        before = np.full_like(by_layer, np.nan)
        before[seen] = statistics.median(by_layer[seen]), *by_layer[seen[:-1]]
        low = counts.layers_below(before, _LAYER_MARGIN)
        low |= counts.layers_below(1, 1 - self.floor / 2)
        low |= counts.layers_below(self._usual, _STEP_MARGIN)

        parts = counts.samples.sum(axis=0)
        best, (head, tail) = np.nanmax(shares(parts.sum(axis=1))), ends(parts)
        part = counts.below(head, share(tail), PROMPT_MARGIN)
        part |= counts.below(counts.pieces.sum(axis=0)[1:], best, _PART_MARGIN).any()

        whole = counts.pieces[:, 0]
        usual = float(np.quantile(shares(whole[whole[:, 1] > 0]), 0.75))
        samples = counts.below(counts.pieces, usual, min(_SAMPLE_MARGIN, usual / 2)).any(axis=1)
        overall = share(counts.layers) < self.floor
        return Lows(overall, low, bool(part), np.flatnonzero(samples).tolist())

    def worth_testing(self, counts: Counts) -> list[int]:
        """If anything looks low, the samples that disagree most, and ordinary ones too.

        The worst may all be loops.
        """
        lows, foreign = self.lows(counts), near_chance(counts)
        usual = np.nan_to_num(self._usual, nan=_FIRST_EXPECTATION)
        if not (lows or foreign or counts.layers_below(usual, _CURIOUS_MARGIN).any()):
            return []
        wrong = counts.wrong.sum(axis=1)
        pool = np.array(foreign.samples or lows.samples or np.flatnonzero(wrong), dtype=int)
        worst = pool[np.argsort(-wrong[pool], kind="stable")[: _EXAMINED // 2]]
        others = np.setdiff1d(counts.replayed_samples, worst)
        size = min(_EXAMINED - len(worst), len(others))
        return [*worst.tolist(), *others[np.linspace(0, len(others) - 1, size, dtype=int)].tolist()]

    def explain(self, cases: list[Case], counts: Counts, replayed: bool) -> list[Finding[int]]:
        """`cases` may be some samples. `replayed` says that their `plain` pass was replayed."""
        whole, (cases, counts) = counts, _without_loops(cases, counts, self.shape)
        lows, foreign, looped = self.lows(counts), near_chance(counts), counts is not whole
        findings, rest = self._tested(cases, counts, lows, replayed)
        if looped:  # samples that were not examined may be loops too
            examined = {case.number for case in cases}
            foreign = replace(foreign, samples=sorted(examined.intersection(foreign.samples)))
            foreign = replace(foreign, part=foreign.part and bool(foreign.samples))
        for n, found in enumerate(findings):
            shown = foreign.widespread or set(found.samples).intersection(foreign.samples)
            if shown and found.cause in causes.MISPLACED:
                findings[n] = replace(found, stops=True)

        explained = {case.number for case in cases}.difference(case.number for case in rest)
        if foreign and not any(found.stops for found in findings):
            findings, rest, lows, explained = [], cases, foreign, set()
        by_pattern = partial(_by_pattern, counts, self.shape, stops=lows is foreign)
        # A fault that most samples show accounts for low layers, and any fault for a low part.
        low_layers = lows.overall or lows.layer is not None
        if (low_layers and 2 * len(explained) <= len(cases)) or (lows.part and not findings):
            everyone = counts.replayed_samples.tolist()
            members = lows.samples if 4 * len(lows.samples) > len(everyone) else everyone
            members = [number for number in members if number not in explained]
            findings.append(by_pattern(members, counts.layers.sum(axis=1), lows.layer))
        else:
            suspects = [case for case in rest if case.number in set(lows.samples)]
            # Samples that were not examined may have the same cause, or be loops too.
            members = [case.number for case in suspects] if findings or looped else lows.samples
            # A few samples are always too short to prove the fault that all have.
            if members and (len(explained) <= len(members) or 2 * len(explained) < len(cases)):
                by_layer = layer_counts(suspects) if suspects else counts.layers[:, 0] * 0
                findings.append(by_pattern(members, by_layer, None))
        return [_with_profile(found, whole) for found in findings]

    def _tested(
        self, cases: list[Case], counts: Counts, lows: Lows, replayed: bool
    ) -> tuple[list[Finding[int]], list[Case]]:
        """The causes that their tests find, and the cases that none explains."""
        shape, rest = self.shape, cases
        findings: list[Finding[int]] = []

        def attempt(
            test: Callable[[list[Case]], list[Finding[int]]], layers: slice = slice(None)
        ) -> None:
            nonlocal rest
            views = [view for case in rest if (view := case.in_layers(layers)).counted.any()]
            for found in test(views) if views else []:
                members = set(found.samples)
                by_layer = layer_counts([case for case in rest if case.number in members])
                findings.append(replace(found, layer=shape.moe_layers[_first_fall(by_layer)]))
                rest = [case for case in rest if case.number not in members]

        attempt(causes.frozen_rows)
        for layers in _sound_inputs(rest, lows) if replayed else [slice(None)]:
            attempt(causes.token_shift, layers)
            attempt(partial(causes.layer_shift, layers=shape.moe_layers[layers]), layers)
            attempt(partial(causes.physical_ids, num_experts=shape.num_experts), layers)
        attempt(
            lambda views: causes.stale_block(views, counts.overlap_by_chance[counts.seen].mean())
        )
        attempt(causes.stale_prefix)
        return sorted(findings, key=lambda found: -len(found.samples)), rest


def _without_loops(
    cases: list[Case], counts: Counts, shape: ModelShape
) -> tuple[list[Case], Counts]:
    """The cases without their loops and, if they have any, counts that stand on what is left."""
    cut = [case.without_loops(1 / math.comb(shape.num_experts, shape.topk)) for case in cases]
    looping = []
    for case, rest in zip(cases, cut, strict=True):
        before, after = layer_counts([case]), layer_counts([rest])
        if (after[:, 1] < 0.75 * before[:, 1]).any():
            wrong_before, wrong_after = (
                (part[:, 1] - part[:, 0]).sum() for part in (before, after)
            )
            looping.append((case.number, 2 * wrong_after < wrong_before))
    if not looping:
        return cut, counts
    layers, samples = np.zeros_like(counts.layers), counts.samples.copy()
    layers[:, 1] = layer_counts(cut)
    samples[[number for number, accounted in looping if accounted]] = 0
    corrected = replace(counts, layers=layers, samples=samples)
    return [case for case in cut if case.counted.any()], corrected


def _first_fall(by_layer: np.ndarray) -> int:
    """The first layer of the counts `[M, 3]` that disagrees at least half as much as the worst."""
    wrong = np.nan_to_num(1 - shares(by_layer))
    return int((wrong >= wrong.max() / 2).argmax())


def _sound_inputs(cases: list[Case], lows: Lows) -> list[slice]:
    """The layers that may be the first bad one. Replay has not yet corrupted its router's input."""
    if not cases:
        return []
    by_layer = layer_counts(cases)
    firsts = {int((shares(by_layer) < 0.9).argmax()), _first_fall(by_layer), lows.layer}
    return [slice(m, m + 1) for m in sorted(m for m in firsts if m is not None)]


def _by_pattern(
    counts: Counts,
    shape: ModelShape,
    members: list[int],
    by_layer: np.ndarray,
    first: int | None,
    stops: bool,
) -> Finding[int]:
    """Name the cause by where these samples disagree. `by_layer` `[M, 3]` may be all zero."""
    parts = counts.samples[members].sum(axis=0)  # [segments, P, 3]
    (head, tail), rates = shares(ends(parts)), shares(by_layer)
    seen = np.flatnonzero(~np.isnan(rates))
    first = _first_fall(by_layer) if first is None else first
    earlier, later = seen[seen < first], seen[seen > first]
    random = rates < counts.chance + _NEAR_CHANCE
    unrelated = counts.is_foreign(by_layer[seen], counts.overlap_by_chance[seen], 1, proof=0)

    minority = 2 * len(members) <= len(counts.replayed_samples)
    evidence = f"Leading tokens agree in {head:.0%} of decisions, and later ones in {tail:.0%}"
    if tail > max(head + PROMPT_MARGIN, LOW):
        cause = "stale_prefix"
    elif head > max(tail + PROMPT_MARGIN, 0.8) or not len(seen):
        # Rollouts of one prompt that have swapped routes differ only in their generations.
        swapped = minority and tail < counts.chance.mean() + _NEAR_CHANCE
        cause = "wrong_sample" if swapped else "unknown"
    elif unrelated.all():
        cause = "wrong_sample" if minority else "unknown"
        evidence = f"Agreement is {share(parts):.0%}, and near chance in every layer"
    else:
        recovers = len(later) and rates[later[0]] > rates[first] + _NEAR_CHANCE
        cause = "one_layer" if random[first] and (recovers or not len(later)) else "weights"
        shown = [*earlier[-1:], first, *later[:1]]
        evidence = "Agreement is " + ", ".join(
            f"{rates[m]:.0%} in layer {shape.moe_layers[m]}" for m in shown
        )
    if stops and cause in ("stale_prefix", "weights"):  # other weights leave more overlap
        cause = "unknown"
    return Finding(
        cause=cause,
        samples=members,
        layer=shape.moe_layers[first] if len(seen) else None,
        evidence=f"{evidence}. No small token shift, layer order or renaming explains it alone.",
        remedy=_REMEDIES[cause],
        stops=stops,
    )


def _with_profile(found: Finding[int], counts: Counts) -> Finding[int]:
    """A cause may be found on excerpts, so add where the whole samples disagree."""
    quarters = shares(counts.samples[found.samples].sum(axis=0)[:, :QUARTERS])
    known = [", ".join(f"{q:.0%}" for q in row if q >= 0) for row in quarters]
    profile = " and then ".join(filter(None, known))
    where = f" By quarter, from the prompts to the generations, these samples agree in {profile}."
    return replace(found, evidence=found.evidence + where * bool(profile))
