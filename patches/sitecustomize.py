"""Applies the plugin to an unmodified launcher and to every process that it starts.

    PYTHONPATH=patches MOE_EXT_CONFIG=configs/plugin.yaml torchrun ... pretrain_gpt.py

Python runs this file at start-up. It imports nothing until the process itself imports Megatron.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _apply(megatron_core: object) -> None:
    import megatron_moe_ext

    megatron_moe_ext.apply_patches()


class _WaitForMegatron:
    """Python only prints an error in this file, but one in an import stops the process."""

    waiting = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "megatron" and self.waiting:
            import wrapt

            self.waiting = False
            wrapt.register_post_import_hook(_apply, "megatron.core")


def _run_the_hidden_one() -> None:
    """Python runs only the first sitecustomize on its path."""
    here = os.path.dirname(os.path.realpath(__file__))
    elsewhere = [folder for folder in sys.path if os.path.realpath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, _WaitForMegatron())
_run_the_hidden_one()
