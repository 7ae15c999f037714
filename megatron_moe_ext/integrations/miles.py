"""miles. `--custom-megatron-init-path megatron_moe_ext.integrations.miles.init` loads it."""

import dataclasses
from typing import Any

import megatron_moe_ext as ext
from megatron_moe_ext.config import resolve_config
from megatron_moe_ext.integrations.slime_family import cover
from megatron_moe_ext.integrations.trainer import Call, seldom

__all__ = ["init"]

_MILES = cover(
    "miles", "backends.training_utils.loss_hub.losses", "backends.training_utils.cp_utils"
)


def init(args: object) -> None:
    """For miles' `--custom-megatron-init-path`. Importing this module has done the work."""


def _drop_own_replay(managers: list[Any]) -> None:
    """The actor enables and fills those in this list. The attention indexer's replay stays."""
    managers[:] = [manager for manager in managers if manager.name != "routing"]


_MILES.on("miles.backends.megatron_utils.actor:all_replay_managers", _drop_own_replay)


# The one call that gets the cell's number after this module is loaded.
@_MILES.around("miles.backends.megatron_utils.actor:FTTestActionActorExecutor.from_args", seldom)
def _start(stock: Call, cell_index: int) -> Any:
    """Under --indep-dp each cell is a job of its own, whose first rank writes files."""
    if cell_index and (config := resolve_config(None)):
        paths = {
            key: getattr(config, key) for key in ("run_log_path", "statistics_path", "dump_path")
        }
        own = {key: path / f"cell{cell_index}" for key, path in paths.items() if path}
        ext.apply_patches(dataclasses.replace(config, placement=None, **own))
    return stock()
