"""A small GRPO trainer on the plugin's public API.

Every rank makes the same calls with the same arguments, and gets the same results. Nothing imports
Megatron before a `Policy` is made, because a machine without a GPU needs its backend first.
"""

import lazy_loader

from megatron_moe_ext import errors

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = errors.explaining_imports()(_load)
