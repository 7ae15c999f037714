"""A small trainer on the plugin's public API. docs/launcher.md describes it.

The public names are those of `__init__.pyi`. None of them imports Megatron before a `Policy` is
made, because a machine without a GPU needs its backend first.
"""

import lazy_loader

from megatron_moe_ext import errors

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = errors.explaining_imports()(_load)
