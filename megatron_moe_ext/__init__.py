"""Routing replay, expert statistics and load balancing for Megatron-Core.

The public names are those of `__init__.pyi`. They load on first use, so importing this package
imports neither Megatron nor torch.
"""

import lazy_loader

from megatron_moe_ext import errors

__version__ = "0.2.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = errors.explaining_imports()(_load)
