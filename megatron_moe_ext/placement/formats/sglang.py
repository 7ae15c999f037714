"""SGLang's `--init-expert-location`. Every model layer has a row, dense or not."""

from pathlib import Path

from megatron_moe_ext.checks import id_array
from megatron_moe_ext.files import write_document
from megatron_moe_ext.placement.table import (
    FileContents,
    SlotTable,
    model_rows,
    num_redundant,
    warn_of_mtp_rows,
)

KEY = "physical_to_logical_map"
SUFFIXES = (".json", ".pt")
NOTE = "Its --tp-size must be a multiple of {ranks}."


def read(document: dict[str, object]) -> FileContents:
    table = id_array(KEY, document[KEY], "layers", "slots")
    return FileContents(table, num_model_layers=len(table))


def write(placement: SlotTable, path: Path) -> None:
    # SGLang passes the keys on as arguments, so there can be no others.
    write_document(path, {KEY: model_rows(placement)})
    warn_of_mtp_rows(placement, path)


def flags(placement: SlotTable, path: Path) -> list[str]:
    return [
        *("--ep-size", str(placement.num_ranks)),
        *("--ep-num-redundant-experts", str(num_redundant(placement))),
        *("--init-expert-location", str(path)),
    ]
