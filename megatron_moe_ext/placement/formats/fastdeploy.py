"""FastDeploy's `rearrange-experts.json`. Every model layer has a row, dense or not."""

import json
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_moe_ext.checks import id_array
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import write_document
from megatron_moe_ext.placement.dispatch import Dispatch
from megatron_moe_ext.placement.rows import count_copies, nth_copy
from megatron_moe_ext.placement.table import (
    FileContents,
    SlotTable,
    model_rows,
    num_redundant,
    warn_of_mtp_rows,
)

KEY = "ep_rank_to_expert_id_list"
SUFFIXES = (".json",)
DISPATCH = "even"


class Tables(NamedTuple):
    """FastDeploy's three int32 tables, under its names. Dense layers have rows too.

    Attributes:
        ep_rank_to_expert_id_list: Each slot's expert, `[layers, slots]`.
        expert_id_to_ep_rank_array: Each expert's slots and then -1, `[layers, experts, replicas]`.
        expert_in_rank_num_list: Each expert's number of replicas, `[layers, experts]`.
    """

    ep_rank_to_expert_id_list: np.ndarray
    expert_id_to_ep_rank_array: np.ndarray
    expert_in_rank_num_list: np.ndarray


def tables(placement: SlotTable) -> Tables:
    table = model_rows(placement)
    (count, num_slots), num_experts = table.shape, placement.num_experts
    rows = np.arange(count)[:, None]
    copies = count_copies(table, num_experts)
    slots_of = np.full((count, num_experts, num_slots - num_experts + 1), -1, np.int32)
    slots_of[rows, table, nth_copy(table)] = np.arange(num_slots)
    return Tables(table.astype(np.int32), slots_of, copies.astype(np.int32))


def read(document: dict[str, object]) -> FileContents:
    table = id_array(KEY, document[KEY], "layers", "slots")
    expected = tables(SlotTable(table, num_ranks=1, num_model_layers=len(table)))
    _, slots_key, copies_key = Tables._fields
    slots = id_array(slots_key, document.get(slots_key, []), "layers", "experts", "copies")
    copies = id_array(copies_key, document.get(copies_key, []), "layers", "experts")
    # FastDeploy lists an expert's slots in any order, and pads them to any width.
    width = expected.expert_in_rank_num_list.max()
    found, wanted = np.sort(slots), np.sort(expected.expert_id_to_ep_rank_array)
    same_slots = np.array_equal(found[..., -width:], wanted[..., -width:])
    if not same_slots or not np.array_equal(copies, expected.expert_in_rank_num_list):
        raise MoeExtError(
            f"{copies_key if same_slots else slots_key} does not agree with {KEY}. Export the "
            "three tables together."
        )
    return FileContents(table, num_experts=copies.shape[1], num_model_layers=len(table))


def write(placement: SlotTable, path: Path, counts: np.ndarray | None = None) -> None:
    """`counts` `[model layers, experts]` is the load that the placement was planned for."""
    table, slots, copies = tables(placement)
    document = {
        "update_timestamp": time.time(),
        "tokens_per_expert_stats_list": np.zeros_like(copies) if counts is None else counts,
        **Tables(table, slots[..., : copies.max()], copies)._asdict(),
        "cost_milliseconds": 0,
        "meta_file_name": str(path),
    }
    write_document(path, document)
    warn_of_mtp_rows(placement, path)


def launch(placement: SlotTable, path: Path, dispatch: Dispatch) -> tuple[list[str], str]:
    config = {"redundant_experts_num": num_redundant(placement)}
    return ["--enable-expert-parallel", "--enable-eplb", "--eplb-config", json.dumps(config)], (
        f"On {dispatch.ranks} ranks, these flags give it tables of this size. We know of no flag "
        "that makes it read the file."
    )
