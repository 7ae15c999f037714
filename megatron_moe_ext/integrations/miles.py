"""miles. `--custom-megatron-init-path megatron_moe_ext.integrations.miles.init` loads it."""

from typing import Any

from megatron_moe_ext.integrations.slime_family import cover

__all__ = ["init"]

_MILES = cover("miles")


def init(args: object) -> None:
    """miles' option wants a function. Importing this module has done the work."""


def _drop_own_replay(managers: list[Any]) -> None:
    """The actor enables and fills those in this list. The attention indexer's replay stays."""
    managers[:] = [manager for manager in managers if manager.name != "routing"]


_MILES.on("miles.backends.megatron_utils.actor:all_replay_managers", _drop_own_replay)
