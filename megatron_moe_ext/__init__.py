"""Routing replay, expert statistics and load balancing for Megatron-Core.

The public names are those of `__init__.pyi`. They load on first use, so importing this package
imports neither Megatron nor torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
