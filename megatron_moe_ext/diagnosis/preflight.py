"""What can be said about a file of rollouts without the model's weights.

Shapes: T tokens, L layer rows, K experts per token. A cell is one token in one layer.
"""

from typing import Any

import numpy as np

from megatron_moe_ext.diagnosis.causes import CAPTURE_DECODING, frozen_span
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import PathLike, read_json
from megatron_moe_ext.models.shape import ModelShape, is_moe_first
from megatron_moe_ext.rollouts.readers.fields import START_FIELDS, first, get
from megatron_moe_ext.rollouts.readers.read import MOE_FIRST, Reader
from megatron_moe_ext.rollouts.routes import declared, has_route, max_id, written_layers
from megatron_moe_ext.rollouts.sample import Sample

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
    prompt = get(body, "token_ids", "input_ids", "prompt_token_ids", "prompt")
    prompt = first(get(get(body, "nvext"), "token_data"), prompt)
    if get(body, "messages") is None and get(body, "text") is None and prompt is None:
        raise MoeExtError(f"{path}: holds no request. Pass the JSON body sent to the engine.")
    if not isinstance(prompt, list) or any(isinstance(item, str) for item in prompt):
        prompt = None
    options = first(get(body, "sampling_params"), body)
    copies = get(options, "n")
    if prompt and isinstance(copies, int) and 1 < copies <= 2**16:
        batch = prompt if isinstance(prompt[0], list) else [prompt]
        prompt = [one for one in batch for _ in range(copies)]
    return prompt, first(
        *(get(part, *START_FIELDS) for part in (body, options, get(body, "nvext")))
    )


def check_file(
    path: PathLike, shape: ModelShape | None = None, prompts: Any = None, start: int | None = None
) -> dict[str, Any]:
    """A summary of the file, ready for JSON. It is sound if `faults` is empty."""
    reader = Reader(shape, prompts, start)
    survey = _Survey(shape)
    for sample in reader.read(path):
        survey.add(sample)
    if survey.rollouts:
        convention, columns, faults = _layer_axis(survey.written, survey.topk, shape)
    else:
        convention, columns, faults = "unknown", [], ["Every request was aborted. Send them again."]
    if survey.misfits:
        faults.append(
            f"{survey.misfits} rollouts differ from the first in layer rows or top-k, first "
            f"{survey.first_misfit}. Keep each model and engine in its own file."
        )
    counts = {kind: int(survey.counts[kind][columns].sum()) for kind in _CELL_FAULTS}
    for kind, message in _CELL_FAULTS.items():
        if counts[kind]:
            _, token, column, name = min(
                survey.firsts[kind][c] for c in columns if survey.counts[kind][c]
            )
            place = f"{name} at token {token}, layer row {column}"
            faults.append(f"{counts[kind]} (token, layer) pairs {message.format(place)}")
    if survey.frozen:
        faults.append(
            f"{survey.frozen} rollouts have frozen rows: one route is repeated for different "
            f"tokens, first in {survey.first_frozen}. {CAPTURE_DECODING}"
        )
    return {
        "format": ", ".join(sorted(reader.formats)),
        "rollouts": survey.rollouts,
        "aborted": survey.aborted,
        "tokens": survey.tokens,
        "declared": survey.declared,
        "layer_rows": len(survey.written),
        "topk": survey.topk,
        "max_id": survey.max_id,
        "layer_convention": convention,
        **counts,
        **({"out_of_range": None} if shape is None else {}),
        "faults": faults,
    }


class _Survey:
    """Faulty cells by layer row, since which rows are dense may be known only at the end."""

    def __init__(self, shape: ModelShape | None) -> None:
        self._shape = shape
        self.rollouts = self.aborted = self.tokens = self.declared = self.misfits = self.frozen = 0
        self.max_id, self.first_misfit, self.first_frozen = -1, "", ""
        self.firsts: dict[str, dict[int, tuple[int, int, int, str]]] = {k: {} for k in _CELL_FAULTS}
        self._set_axes(0, 0)

    def _set_axes(self, layers: int, topk: int) -> None:
        self.topk, self.written = topk, np.zeros(layers, bool)
        self.counts = {kind: np.zeros(layers, np.int64) for kind in _CELL_FAULTS}

    def add(self, rollout: Sample) -> None:
        if (routes := rollout.routes) is None:
            self.aborted += 1
            return
        ids = routes.expert_ids
        if not self.rollouts:
            self._set_axes(*ids.shape[1:])
        self.rollouts += 1
        self.tokens += len(ids)
        if ids.shape[1:] != (len(self.written), self.topk):
            self.misfits += 1
            self.first_misfit = self.first_misfit or rollout.name
            return
        self.max_id = max(self.max_id, max_id(routes))
        self.written |= written_layers(ids)
        if span := frozen_span(ids, rollout.token_ids):
            self.frozen += 1
            where = f"{rollout.name} at tokens {span[0]} to {span[-1]}"
            self.first_frozen = self.first_frozen or where
        needed, empty = ~declared(routes)[:-1, None], ids[:-1].min(axis=2) < 0
        self.declared += int((~needed).sum())
        cells = {"missing": empty & needed, "repeated": ~has_route(ids[:-1]) & ~empty & needed}
        if self._shape is not None and max_id(routes) >= self._shape.num_experts:
            cells["out_of_range"] = ids.max(axis=2) >= self._shape.num_experts
        for kind, faulty in cells.items():
            counts = faulty.sum(axis=0)
            for column in np.flatnonzero((counts > 0) & (self.counts[kind] == 0)).tolist():
                token = int(faulty[:, column].argmax())
                self.firsts[kind][column] = self.rollouts, token, column, rollout.name
            self.counts[kind] += counts


def _layer_axis(
    written: np.ndarray, topk: int, shape: ModelShape | None
) -> tuple[str, list[int], list[str]]:
    """The layer convention, the rows that should hold routes, and what is wrong with the axes."""
    width, used = len(written), np.flatnonzero(written).tolist()
    faults = [] if used else [f"No layer has a route. {_NOT_CAPTURED}"]
    if shape is None:
        if not used:
            return "unknown", used, faults
        if not written[-1] and written[: len(used)].all():
            return "MoE first", used, [f"It seems that {MOE_FIRST} --model would settle it."]
        return "MoE layers only" if written.all() else "all layers", used, faults
    moe = list(shape.moe_layers)
    if topk != shape.topk:
        faults.append(f"It has top-{topk} and the model top-{shape.topk}. Pass the engine's model.")
    if width not in (shape.num_layers, len(moe)):
        faults.append(
            f"It has {width} layer rows, but the model has {shape.num_layers} layers, {len(moe)} "
            "of them MoE. Pass the engine's model."
        )
        return "unknown", used, faults
    if is_moe_first(shape, written):
        return "MoE first", list(range(len(moe))), [*faults, f"In this file {MOE_FIRST}"]
    if width != shape.num_layers:
        rows = [row for row in range(width) if written[row] or moe[row] not in shape.hash_layers]
        return "MoE layers only", rows, faults
    # SGLang captures no hash layer, and loses nothing by it: the token decides their routes.
    moe = [layer for layer in moe if written[layer] or layer not in shape.hash_layers]
    if dense := sorted(set(used) - set(moe)):
        faults.append(
            f"Layer {dense[0]} is dense in the model but has routes. The layer axis is shifted, "
            "or the model is another one. Pass the routes unchanged, with the engine's model."
        )
    if topk == 1 and (empty := sorted(set(moe) - set(used))) and used:
        faults.append(f"MoE layer {empty[0]} holds only expert 0. {_NOT_CAPTURED}")
    return "all layers", moe, faults
