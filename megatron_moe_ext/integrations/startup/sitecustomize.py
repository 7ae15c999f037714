"""Python runs this at the start of every process under `moe-ext run`.

It imports nothing until the process itself imports Megatron or a trainer.
"""

from __future__ import annotations  # the system's Python may be an old one

import configparser
import importlib
import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.realpath(__file__))
_registry = configparser.ConfigParser()
_registry.read(os.path.join(os.path.dirname(_here), "registry.ini"))
_TRAINERS = {_registry[module]["imported_as"]: module for module in _registry.sections()}


def _apply(megatron_core: object) -> None:
    import megatron_moe_ext

    # With any config, the model of a trainer that has no integration is attached when it trains.
    megatron_moe_ext.apply_patches(os.environ.get("MOE_EXT_CONFIG") or {})


class _Watcher:
    """Python only prints an error in this file, but one in an import stops the process."""

    def __init__(self) -> None:
        self._waiting = {"megatron.core", *_TRAINERS}

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._waiting:
            return None
        # A trainer is a package. Anything else of that name is absent, or the user's own.
        self._waiting.remove(name)
        spec = importlib.util.find_spec(name)
        if spec is None or not ("." in name or spec.submodule_search_locations):
            self._waiting.add(name)
            return None
        if importlib.util.find_spec("megatron_moe_ext") is None:
            self._waiting.add(name)
            # Not an ImportError, which a trainer may catch and go on without the plugin.
            raise RuntimeError(
                f"{sys.executable} imports {name} under moe-ext run, but does not have the plugin. "
                "Install megatron-moe-ext into its environment too."
            )
        if name in _TRAINERS:
            importlib.import_module(f"megatron_moe_ext.integrations.{_TRAINERS[name]}")
        else:
            importlib.import_module("wrapt").register_post_import_hook(_apply, name)
        return importlib.util.find_spec(name)  # again, now that the hooks are there


sys.meta_path.insert(0, _Watcher())

# Python runs only the first sitecustomize on its path. patches/ has a link to this one.
_this = os.path.realpath(__file__)
sys.path[:] = [
    folder
    for folder in sys.path
    if os.path.realpath(os.path.join(folder, "sitecustomize.py")) != _this
]
if (_next := importlib.machinery.PathFinder.find_spec("sitecustomize")) and _next.loader:
    _next.loader.exec_module(importlib.util.module_from_spec(_next))
