"""SGLang's `--init-expert-location`. Every model layer has a row, dense or not."""

from pathlib import Path

from megatron_moe_ext.checks import id_array
from megatron_moe_ext.files import write_document
from megatron_moe_ext.placement.dispatch import Dispatch
from megatron_moe_ext.placement.table import (
    FileContents,
    SlotTable,
    model_rows,
    num_redundant,
    warn_of_mtp_rows,
)

KEY = "physical_to_logical_map"
SUFFIXES = (".json", ".pt")
DISPATCH = "sglang"


def read(document: dict[str, object]) -> FileContents:
    table = id_array(KEY, document[KEY], "layers", "slots")
    return FileContents(table, num_model_layers=len(table))


def write(placement: SlotTable, path: Path) -> None:
    # SGLang passes the keys on as arguments, so there can be no others.
    write_document(path, {KEY: model_rows(placement)})
    warn_of_mtp_rows(placement, path)


def launch(placement: SlotTable, path: Path, dispatch: Dispatch) -> tuple[list[str], str]:
    ranks = dispatch.ranks
    flags = [
        *("--ep-size", str(ranks)),
        *("--ep-num-redundant-experts", str(num_redundant(placement))),
        *("--init-expert-location", str(path)),
        *("--ep-dispatch-algorithm", "dynamic"),
        *("--moe-a2a-backend", "none" if dispatch.rule == "even" else "deepep"),
    ]
    if dispatch.rule == "even":
        return flags, (
            f"Its --tp-size must be a multiple of {ranks}. This is safe in SGLang 1.0.1.\n"
            "In 0.5.15.post1 it gives wrong rollouts for Qwen3-MoE, with no error."
        )
    return flags, (
        f"Its --tp-size must be {ranks}, and its --nnodes {dispatch.nodes}. This is safe in SGLang "
        "1.0.1, whose figures these are.\n0.5.15.post1 shares less evenly, and without DeepEP it "
        "gives wrong rollouts for Qwen3-MoE, with no error.\nA placement turns off slime's "
        "rank-local update of expert weights."
    )
