"""From low agreement to findings: first the faults that can be undone, then the patterns.

Shapes: M MoE layers, P parts of a segment.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from megatron_moe_ext.diagnosis import causes
from megatron_moe_ext.diagnosis.agreement import PROMPT_MARGIN, Counts, Lows, ends, share, shares
from megatron_moe_ext.diagnosis.causes import LOW, Case, Finding, finding, layer_counts
from megatron_moe_ext.models.shape import ModelShape

_NEAR_CHANCE = 0.15
_REMEDIES = {
    "stale_prefix": causes.RESET_CACHE,
    "weights": "The engine and the trainer seem to hold different weights. Check that the last "
    "weight update reached every engine, its experts included, and that both use the same router "
    "settings. Rollouts from a much older policy look the same.",
    "one_layer": "Check how the engine captures this layer's routes, and that the weight update "
    "includes its router and expert bias.",
    "wrong_sample": "These routes seem to belong to other tokens. Check what reorders, filters, "
    "cuts or tokenizes the samples again between the engine and the trainer.",
    "unknown": "Check that each sample has its own routes, and that the engine has the trainer's "
    "weights and router settings. Then compare tensor dumps.",
}


def explain(
    cases: list[Case],
    counts: Counts,
    judge: Callable[[Counts], Lows],
    shape: ModelShape,
    *,
    replayed: bool,
) -> list[Finding]:
    """`cases` may be some of the samples. `replayed` says that their `plain` pass was replayed."""
    cases, corrected = _without_loops(cases, counts, shape)
    lows, looped, counts = judge(corrected), corrected is not counts, corrected
    findings: list[Finding] = []
    rest = cases

    def attempt(test: Callable[[list[Case]], list[Finding]], layers: slice = slice(None)) -> None:
        nonlocal rest
        views = [view for case in rest if (view := case.in_layers(layers)).counted.any()]
        for found in test(views) if views else []:
            members = set(found["rollouts"])
            first = _first_bad([case for case in rest if case.number in members])
            findings.append(found | {"layer": shape.moe_layers[first]})
            rest = [case for case in rest if case.number not in members]

    attempt(causes.frozen_rows)
    for layers in _sound_inputs(rest, lows) if replayed else [slice(None)]:
        attempt(causes.token_shift, layers)
        attempt(partial(causes.layer_shift, layers=shape.moe_layers[layers]), layers)
        attempt(partial(causes.physical_ids, num_experts=shape.num_experts), layers)
    attempt(causes.stale_prefix)
    findings.sort(key=lambda found: -len(found["rollouts"]))

    # A fault that most samples show accounts for low layers, and any fault for a low part.
    explained = {case.number for case in cases}.difference(case.number for case in rest)
    low_layers = lows.overall or lows.layer is not None
    if (low_layers and 2 * len(explained) <= len(cases)) or (lows.part and not findings):
        replayed_samples = np.flatnonzero(counts.samples[..., 1].any(axis=(1, 2))).tolist()
        members = lows.samples if 4 * len(lows.samples) > len(replayed_samples) else []
        members = [n for n in members or replayed_samples if n not in explained]
        findings.append(_by_pattern(members, counts.layers.sum(axis=1), counts, shape, lows.layer))
    else:
        low = set(lows.samples)
        suspects = [case for case in rest if case.number in low]
        # Samples that were not examined may have the same cause, or be loops too.
        if members := [case.number for case in suspects] if findings or looped else lows.samples:
            by_layer = layer_counts(suspects) if suspects else counts.layers[:, 0] * 0
            found = _by_pattern(members, by_layer, counts, shape, None)
            # A few samples are always too short to prove the fault that all have.
            findings += [found] * (
                len(explained) <= len(members) or 2 * len(explained) < len(cases)
            )
    return findings


def _without_loops(
    cases: list[Case], counts: Counts, shape: ModelShape
) -> tuple[list[Case], Counts]:
    """The cases without their loops and, if they have any, counts that stand on what is left."""
    cut = [case.without_loops(1 / math.comb(shape.num_experts, shape.topk)) for case in cases]
    looping = []
    for case, rest in zip(cases, cut, strict=True):
        before, after = layer_counts([case]), layer_counts([rest])
        if (after[:, 1] < 0.75 * before[:, 1]).any():
            looping.append((case.number, 2 * np.diff(after).sum() < np.diff(before).sum()))
    if not looping:
        return cut, counts
    layers, samples = np.zeros_like(counts.layers), counts.samples.copy()
    layers[:, 1] = layer_counts(cut)
    samples[[number for number, accounted in looping if accounted]] = 0
    return [case for case in cut if case.counted.any()], replace(
        counts, layers=layers, samples=samples
    )


def _first_bad(cases: list[Case]) -> int:
    return _first_fall(shares(layer_counts(cases)))


def _first_fall(by_layer: np.ndarray) -> int:
    """The first of the M layers that disagrees at least half as much as the worst."""
    wrong = np.nan_to_num(1 - by_layer)
    return int((wrong >= wrong.max() / 2).argmax())


def _sound_inputs(cases: list[Case], lows: Lows) -> list[slice]:
    """The layers that may be the first bad one. Replay has not yet corrupted its router's input."""
    if not cases:
        return []
    by_layer = shares(layer_counts(cases))
    firsts = {int((by_layer < 0.9).argmax()), _first_fall(by_layer), lows.layer}
    return [slice(m, m + 1) for m in sorted(m for m in firsts if m is not None)]


def _by_pattern(
    members: list[int], by_layer: np.ndarray, counts: Counts, shape: ModelShape, first: int | None
) -> Finding:
    """Name the cause by where these samples disagree. `by_layer` `[M, 2]` may be all zero."""
    parts = counts.samples[members].sum(axis=0)  # [segments, P, 2]
    head, tail = shares(ends(parts))
    rates = shares(by_layer)
    seen = np.flatnonzero(~np.isnan(rates))
    first = _first_fall(rates) if first is None else first
    earlier, later = seen[seen < first], seen[seen > first]
    random = rates < counts.chance + _NEAR_CHANCE
    layer = shape.moe_layers[first] if len(seen) else None

    minority = 2 * len(members) <= np.count_nonzero(counts.samples.any(axis=(1, 2, 3)))
    evidence = f"Leading tokens agree in {head:.0%} of decisions, and later ones in {tail:.0%}"
    if tail > max(head + PROMPT_MARGIN, LOW):
        cause = "stale_prefix"
    elif head > max(tail + PROMPT_MARGIN, 0.8) or not len(seen):
        # Rollouts of one prompt that have swapped routes differ only in their generations.
        cause = (
            "wrong_sample" if minority and tail < counts.chance.mean() + _NEAR_CHANCE else "unknown"
        )
    elif random[seen].all():
        cause = "wrong_sample" if minority else "unknown"
        evidence = f"Agreement is {share(parts):.0%}, and near chance in every layer"
    else:
        recovers = len(later) and rates[later[0]] > rates[first] + _NEAR_CHANCE
        cause = "one_layer" if random[first] and (recovers or not len(later)) else "weights"
        shown = [*earlier[-1:], first, *later[:1]]
        evidence = "Agreement is " + ", ".join(
            f"{rates[m]:.0%} in layer {shape.moe_layers[m]}" for m in shown
        )
    evidence += ". No small token shift, layer order or renaming of experts explains it alone."
    return finding(cause, members, evidence, _REMEDIES[cause]) | {"layer": layer}
