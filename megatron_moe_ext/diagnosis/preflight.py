"""What can be said about a file of rollouts without the model's weights.

Shapes: T tokens, L layer rows, K experts per token. A cell is one token in one layer.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from megatron_moe_ext.diagnosis.causes import CAPTURE_DECODING, frozen_span
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import PathLike, read_json
from megatron_moe_ext.models.shape import ModelShape, is_moe_first
from megatron_moe_ext.rollouts.columns import moe_rows
from megatron_moe_ext.rollouts.readers.fields import START_FIELDS, first, get
from megatron_moe_ext.rollouts.readers.read import MOE_FIRST, Reader
from megatron_moe_ext.rollouts.routes import Routes, declared, has_route, max_id, written_layers

_CELL_FAULTS = {
    "missing": "have no route, first in {}. Stitch each turn to the earlier ones, and send "
    "next_start() as its start offset.",
    "repeated": "repeat an expert, first in {}. Zeros there mean that the engine did not capture "
    "them: check its prefix cache and MoE kernel. If a whole layer is zero, check that the model's "
    "shape does not take a dense layer for an MoE one.",
    "out_of_range": "hold an id beyond the model's experts, first in {}. If the engine ran EPLB, "
    "these are physical slots: read the file with its placement.",
}
_NOT_CAPTURED = "Run the engine with a MoE kernel that captures routes, such as Triton's."


def read_request(path: PathLike) -> tuple[Any, Any]:
    """The prompt's token ids and the start offset in a saved request, each None if absent."""
    try:
        saved = read_json(path)
    except MoeExtError as error:
        raise MoeExtError(f"{error} Pass the JSON body sent to the engine.") from None
    body = first(get(saved, "body"), saved)
    prompt = get(body, "nvext.token_data", "token_ids", "input_ids", "prompt_token_ids", "prompt")
    if get(body, "messages", "text") is None and prompt is None:
        raise MoeExtError(f"{path}: holds no request. Pass the JSON body sent to the engine.")
    if not isinstance(prompt, list) or any(isinstance(item, str) for item in prompt):
        prompt = None
    copies = get(body, "sampling_params.n", "n")
    if prompt and isinstance(copies, int) and 1 < copies <= 2**16:
        batch = prompt if isinstance(prompt[0], list) else [prompt]
        prompt = [one for one in batch for _ in range(copies)]
    parts = "", "sampling_params.", "nvext."
    return prompt, get(body, *(part + field for part in parts for field in START_FIELDS))


def check_file(
    path: PathLike, shape: ModelShape | None = None, prompts: Any = None, start: int | None = None
) -> dict[str, Any]:
    """A summary of the file, ready for JSON. It is sound if `faults` is empty."""
    reader = Reader(shape, prompts, start)
    totals = dict.fromkeys(("rollouts", "aborted", "tokens", "declared"), 0)
    cells, misfits, frozen = _FaultyCells(), [], []
    written, topk, highest = np.zeros(0, bool), 0, -1
    for sample in reader.read(path):
        totals["aborted" if sample.routes is None else "rollouts"] += 1
        if (routes := sample.routes) is None:
            continue
        ids = routes.expert_ids
        totals["tokens"] += len(ids)
        totals["declared"] += int(declared(routes)[:-1].sum())
        if not topk:
            written, topk = written_layers(ids), ids.shape[2]
        if ids.shape[1:] != (len(written), topk):
            misfits.append(sample.name)
            continue
        written, highest = written | written_layers(ids), max(highest, max_id(routes))
        cells.add(routes, sample.name, shape)
        if span := frozen_span(ids, sample.token_ids):
            frozen.append(f"{sample.name} at tokens {span[0]} to {span[-1]}")
    convention, rows, faults = _layer_axis(written, topk, shape)
    if misfits:
        faults.append(
            f"{len(misfits)} rollouts differ from the first in layer rows or top-k, first "
            f"{misfits[0]}. Keep each model and engine in its own file."
        )
    for kind, message in _CELL_FAULTS.items():
        totals[kind] = sum(cells.counts[kind, row] for row in rows)
        if places := [place for row, place in cells.firsts[kind].items() if row in rows]:
            faults.append(f"{totals[kind]} (token, layer) pairs {message.format(places[0])}")
    if frozen:
        faults.append(
            f"{len(frozen)} rollouts have frozen rows: one route is repeated for different "
            f"tokens, first in {frozen[0]}. {CAPTURE_DECODING}"
        )
    return {
        "format": ", ".join(sorted(reader.formats)),
        **totals,
        **({"out_of_range": None} if shape is None else {}),
        "layer_rows": len(written),
        "topk": topk,
        "max_id": highest,
        "layer_convention": convention,
        "faults": faults,
    }


class _FaultyCells:
    """By kind and layer row, since which rows are dense may be known only at the end."""

    def __init__(self) -> None:
        self.counts = Counter[tuple[str, int]]()
        self.firsts = defaultdict[str, dict[int, str]](dict)  # the earliest first

    def add(self, routes: Routes, name: str, shape: ModelShape | None) -> None:
        ids = routes.expert_ids
        needed, empty = ~declared(routes)[:-1, None], ids[:-1].min(axis=2) < 0
        cells = {"missing": empty & needed, "repeated": ~has_route(ids[:-1]) & ~empty & needed}
        if shape is not None and max_id(routes) >= shape.num_experts:
            cells["out_of_range"] = ids.max(axis=2) >= shape.num_experts
        for kind, faulty in cells.items():
            rows = np.flatnonzero(faulty.any(axis=0)).tolist()
            for token, row in sorted((faulty[:, row].argmax(), row) for row in rows):
                self.counts[kind, row] += int(faulty[:, row].sum())
                self.firsts[kind].setdefault(row, f"{name} at token {token}, layer row {row}")


def _layer_axis(
    written: np.ndarray, topk: int, shape: ModelShape | None
) -> tuple[str, list[int], list[str]]:
    """The layer convention, the rows that should hold routes, and what is wrong with the axes."""
    if not topk:
        return "unknown", [], ["Every request was aborted. Send them again."]
    width, used = len(written), np.flatnonzero(written).tolist()
    faults = [] if used else [f"No layer has a route. {_NOT_CAPTURED}"]
    if shape is None:
        if not used:
            return "unknown", used, faults
        if not written[-1] and written[: len(used)].all():
            return "MoE first", used, [f"It seems that {MOE_FIRST} --model would settle it."]
        return "MoE layers only" if written.all() else "all layers", used, faults
    try:
        rows = moe_rows(shape, width, topk, "It")
    except MoeExtError as error:
        return "unknown", used, [*faults, str(error)]
    if is_moe_first(shape, written):
        return "MoE first", list(range(len(rows))), [*faults, f"In this file {MOE_FIRST}"]
    # SGLang captures no hash layer, and loses nothing by it: the token decides their routes.
    layer_of = dict(zip(rows, shape.moe_layers, strict=True))
    moe = [row for row in rows if written[row] or layer_of[row] not in shape.hash_layers]
    if dense := sorted(set(used) - set(moe)):
        faults.append(
            f"Layer {dense[0]} is dense in the model but has routes. The layer axis is shifted, "
            "or the model is another one. Pass the routes unchanged, with the engine's model."
        )
    if topk == 1 and (empty := sorted(set(moe) - set(used))) and used:
        faults.append(f"MoE layer {layer_of[empty[0]]} holds only expert 0. {_NOT_CAPTURED}")
    return "all layers" if width == shape.num_layers else "MoE layers only", moe, faults
