"""vllm-ascend's `expert_map_path`. Rows are the MoE and then the MTP layers, by position."""

import json
from pathlib import Path
from typing import Any

from megatron_moe_ext.checks import brief, id_array
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import write_document
from megatron_moe_ext.placement.dispatch import Dispatch
from megatron_moe_ext.placement.table import FileContents, SlotTable, distinct_by_rank

KEY = "layer_list"
SUFFIXES = (".json",)
DISPATCH = "ascend"


def read(document: dict[str, Any]) -> FileContents:
    try:
        experts = [[d["device_expert"] for d in layer["device_list"]] for layer in document[KEY]]
    except (KeyError, TypeError, IndexError):
        raise MoeExtError(
            f"each entry of {KEY} needs a device_list, and each entry of that a device_expert. "
            "Add what is missing."
        ) from None
    table = id_array("device_expert", experts, "layers", "devices", "slots")
    if document.get("moe_layer_count") != len(table):
        raise MoeExtError(
            f"moe_layer_count is {brief(document.get('moe_layer_count'))}, but {KEY} has "
            f"{len(table)} layers. Make them equal."
        )
    # Like the engine, this goes by position and ignores layer_id and device_id.
    return FileContents(table.reshape(len(table), -1), num_ranks=table.shape[1], distinct=True)


def write(placement: SlotTable, path: Path) -> None:
    if placement.layers is None and placement.num_model_layers is not None:
        raise MoeExtError(
            "vllm-ascend counts MoE layers only, and it is unknown which of these rows are dense "
            "layers. Give layers to Placement.load."
        )
    layers = [
        {
            "layer_id": position,
            "device_count": len(ranks),
            "device_list": [
                {"device_id": rank, "device_expert": experts} for rank, experts in enumerate(ranks)
            ],
        }
        for position, ranks in enumerate(distinct_by_rank(placement).tolist())
    ]
    write_document(path, {"moe_layer_count": len(layers), KEY: layers})


def launch(placement: SlotTable, path: Path, dispatch: Dispatch) -> tuple[list[str], str]:
    # The engine takes the number of redundant experts from the map.
    config = {"eplb_config": {"expert_map_path": str(path)}}
    return ["--enable-expert-parallel", "--additional-config", json.dumps(config)], (
        f"Its tensor and data parallel sizes must multiply to {dispatch.ranks}. This is safe in "
        "vllm-ascend 0.23.0."
    )
