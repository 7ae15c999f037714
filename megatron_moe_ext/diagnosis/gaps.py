"""The finding for routes that are absent, though nobody declared them so.

A *gap* is a last axis of 2: the cells that need a route and have none, and all that need one. A
failed sample, the tokens before a start offset and those given to `with_live` need none.

Shapes: M MoE layers, N samples.
"""

from dataclasses import replace

import numpy as np

from megatron_moe_ext.diagnosis.agreement import shares
from megatron_moe_ext.diagnosis.finding import Finding

_GAPS: Finding[int] = Finding(
    cause="missing",
    evidence="",
    remedy="Zeros or -1 mean that the engine did not capture these routes: check its version, CUDA "
    "graphs, prefix cache and MoE kernel with `moe-ext check`. Declare what is absent on purpose: "
    "None for a failed sample, start= for an offset, with_live for tokens, moe.live for a forward.",
)
NO_ROUTES: Finding[int] = Finding(
    cause="missing",
    evidence="No sample has a route, so nothing was replayed.",
    remedy="Start the engine with --enable-return-routed-experts, and pass on what it returns.",
    stops=True,
)


def find_gaps(
    by_layer: np.ndarray, by_sample: np.ndarray, layers: tuple[int, ...], limit: float
) -> list[Finding[int]]:
    """`by_layer` is `[M, 2]`. `by_sample` `[N, 2, 2]` has all tokens, then the generated ones."""
    layer_shares, (whole, generated) = shares(by_layer), shares(by_sample.sum(axis=0))
    members = np.flatnonzero((shares(by_sample) > limit).any(axis=1)).tolist()
    low = np.flatnonzero(layer_shares > limit)
    layer, stops = None, True
    if 0 < len(low) < np.count_nonzero(by_layer[:, 1]):
        layer = layers[low[0]]
        evidence = f"Layer {layer} lacks {layer_shares[low[0]]:.1%} of its routes."
    elif generated > limit and generated > whole:
        evidence = f"The generated tokens lack {generated:.1%} of their routes."
    elif len(low):
        evidence = f"The step lacks {shares(by_layer.sum(axis=0)):.1%} of its routes."
    elif members:
        share, stops = shares(by_sample[members, 0].sum(axis=0)), False
        evidence = f"These samples lack {share:.1%} of their routes, and the step {whole:.1%}."
    else:
        return []
    members = members or np.flatnonzero(by_sample[:, 0, 0]).tolist()
    return [replace(_GAPS, samples=members, layer=layer, evidence=evidence, stops=stops)]
