"""TensorRT-LLM's `moe_config.load_balancer` YAML. Keys are the model's own layer numbers."""

import json
from pathlib import Path
from typing import Any

from megatron_moe_ext.checks import brief, id_array, layer_numbers
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import write_file
from megatron_moe_ext.placement.dispatch import Dispatch
from megatron_moe_ext.placement.table import (
    FileContents,
    SlotTable,
    all_rows,
    model_layers,
    row_layers,
)

KEY = "initial_global_assignments"
SUFFIXES = (".yaml", ".yml")
DISPATCH = "even"


def read(document: dict[str, Any]) -> FileContents:
    if not isinstance(document[KEY], dict):
        raise MoeExtError(f"{KEY} must map each layer's number to its list of experts.")
    keys = [int(key) if str(key).isdecimal() else key for key in document[KEY]]
    layers = layer_numbers(sorted(keys, key=lambda key: (len(str(key)), str(key))), None)
    rows = dict(zip(keys, document[KEY].values(), strict=True))
    table = id_array(KEY, [rows[layer] for layer in layers], "layers", "slots")
    if str(document.get("num_slots")) != str(table.shape[1]):
        raise MoeExtError(
            f"num_slots is {brief(document.get('num_slots'))}, but each layer lists "
            f"{table.shape[1]} slots. Make them equal."
        )
    return FileContents(table, layers=layers)


def write(placement: SlotTable, path: Path) -> None:
    table, layers = all_rows(placement), list(row_layers(placement))
    if count := len(placement.mtp_rows):
        first = model_layers(placement, "numbers MTP layers after all others")
        layers += range(first, first + count)
    # No ep_size: the engine's config class rejects keys that it does not know.
    lines = [f"num_slots: {table.shape[1]}", "layer_updates_per_iter: 0", f"{KEY}:"]
    for layer, row in zip(layers, table.tolist(), strict=True):
        lines.append(f"  {layer}: {row}")
    write_file(path, "".join(f"{line}\n" for line in lines).encode())


def launch(placement: SlotTable, path: Path, dispatch: Dispatch) -> tuple[list[str], str]:
    return ["--ep_size", str(dispatch.ranks)], (
        "The file follows TensorRT-LLM's source, and we have not run any release with it. "
        f"Its --tp_size must be a multiple of {dispatch.ranks}, and its --config file needs:\n"
        "  enable_attention_dp: true\n"
        "  moe_config:\n"
        f"    load_balancer: {json.dumps(str(path), ensure_ascii=False)}"
    )
