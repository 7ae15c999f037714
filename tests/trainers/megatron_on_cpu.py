"""Getting `megatron.training` through its start-up with no GPU."""

from tests.support import ranks  # noqa: F401  Before Megatron.
from tests.trainers import cuda_queries  # noqa: F401
from tests.trainers.placeholders import standing_in

# isort: split
import torch

with standing_in("triton"):
    from megatron.training import initialize, training


class _WithOneGpu:
    """`torch` or `torch.cuda`, as the start-up code sees it."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        answers = {"is_available": lambda: True, "device_count": lambda: 0}
        if name == "cuda":
            return _WithOneGpu(torch.cuda)
        return answers.get(name) or getattr(self._module, name)


def _nothing(*args, **kwargs):
    pass


initialize.torch = _WithOneGpu(torch)
initialize._compile_dependencies = training.set_jit_fusion_options = _nothing
