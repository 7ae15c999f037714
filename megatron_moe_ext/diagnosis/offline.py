"""Where an engine's routes and the trainer's disagree, and which usual cause fits.

Shapes: T tokens, R = T - 1 router rows, M MoE layers, K experts per token.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_moe_ext.diagnosis import causes
from megatron_moe_ext.diagnosis.agreement import PARTS, Counts, parts_of, share
from megatron_moe_ext.diagnosis.causes import Case
from megatron_moe_ext.diagnosis.gaps import NO_ROUTES
from megatron_moe_ext.diagnosis.rules import Rules
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.models.shape import Model, ModelShape, as_shape
from megatron_moe_ext.rollouts.columns import layer_columns
from megatron_moe_ext.rollouts.rollout import Rollout
from megatron_moe_ext.rollouts.routes import Routes, absent_layers


def diagnose(
    rollouts: Sequence[Rollout],
    model: Model,
    *,
    own: Sequence[Routes],
    live: Sequence[Routes] | None = None,
) -> dict[str, Any]:
    """Run a step's tests of the routes on whole rollouts, on one rank.

    The result is ready for JSON. It has `agreement`, `prompt_agreement` and `generation_agreement`
    (None where nothing was replayed), the lists `layers` and `rollouts`, and `findings`, which is
    empty if all is well. Each is a `Finding` as a dict, with the indices `rollouts` for `samples`.

    Args:
        rollouts: With the engine's routes.
        model: The trainer's, as a checkpoint folder, its config or a `ModelShape`.
        own: For each rollout, what `moe.replay(..., observe=True)` yields, after `moe.gather`.
        live: The same from `moe.record`, without replay. With these, causes are tested in all
            layers, and otherwise only in the first bad one, which corrupts the later ones.
    """
    shape, rollouts = as_shape(model), list(rollouts)
    if not len(rollouts) == len(own) == len(own if live is None else live):
        raise MoeExtError(
            f"Got {len(rollouts)} rollouts, {len(own)} own routes and {len(live or ())} from a "
            "pass without replay. Pass one of each per rollout."
        )
    cases, layers = [], len(shape.moe_layers)
    by_layer = np.zeros((layers, 2, 3))
    by_part = np.zeros((len(rollouts), 2 * PARTS, 3))
    load = np.zeros((layers, shape.num_experts + 1), np.int64)  # the last takes -1
    for number, rollout in enumerate(rollouts):
        columns = list(layer_columns(shape, rollout.routes, rollout.name))
        ids = rollout.routes.expert_ids
        own_ids = _trainer_ids(own[number], rollout, shape)
        plain_ids = own_ids if live is None else _trainer_ids(live[number], rollout, shape)
        case = Case.of(number, rollout.prompt_length, columns, ids[:-1], plain_ids)
        replayed = case if live is None else Case.of(number, 0, columns, ids[:-1], own_ids)
        cells = np.stack(
            [replayed.agreed, replayed.counted, replayed.overlap * shape.topk], axis=-1
        )
        for segment, part in enumerate(np.split(cells, [rollout.prompt_length])):
            by_layer[:, segment] += part.sum(axis=0)
        parts = parts_of(ids, rollout.prompt_length, np.arange(len(cells)))
        np.add.at(by_part[number], parts, cells.sum(axis=1))
        np.add.at(load, (np.arange(layers)[:, None], ids[:-1, columns]), 1)
        if case.counted.any():
            cases.append(case)
    counts = Counts.of(by_layer, by_part, load[:, :-1], shape.topk)
    if cases:
        findings = Rules(shape, causes.LOW).explain(cases, counts, replayed=live is None)
    else:
        findings = [replace(NO_ROUTES, samples=[*range(len(rollouts))])]
    return {
        **_agreements(by_layer.sum(axis=0)),
        "layers": [
            {"layer": layer, "agreement": _share(by_layer[m])}
            for m, layer in enumerate(shape.moe_layers)
        ],
        "rollouts": [
            {"name": rollout.name, **_agreements(row)}
            for rollout, row in zip(rollouts, counts.samples, strict=True)
        ],
        "findings": [
            {"rollouts" if key == "samples" else key: value for key, value in found.items()}
            for found in findings
        ],
    }


def _trainer_ids(routes: Routes, rollout: Rollout, shape: ModelShape) -> np.ndarray:
    """`[R, M, K]`. The trainer may have left the last token out."""
    if not isinstance(routes, Routes):
        raise MoeExtError(
            f"The trainer's record of {rollout.name} is a {type(routes).__name__}. Pass the Routes "
            "that replay(observe=True) or record() yields."
        )
    columns = layer_columns(shape, routes, f"The trainer's record of {rollout.name}")
    rows = len(rollout.token_ids) - 1
    if routes.num_tokens not in (rows, rows + 1) or absent_layers(routes):
        raise MoeExtError(
            f"{rollout.name} has {rows + 1} tokens, and the trainer recorded {routes!r}. Pass "
            "its own routes, gathered over all pipeline stages."
        )
    return routes.expert_ids[:rows, list(columns)]


def _share(counts: np.ndarray) -> float | None:
    return None if math.isnan(found := share(counts)) else found


def _agreements(by_segment: np.ndarray) -> dict[str, float | None]:
    return {
        "agreement": _share(by_segment),
        "prompt_agreement": _share(by_segment[0]),
        "generation_agreement": _share(by_segment[1]),
    }
