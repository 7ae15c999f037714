"""gloo under NCCL's rules, for every rank of every test.

Tensors must be dense and of a type that NCCL has. An asynchronous operation works on copies: its
result is poison until it is awaited, and nothing may write to its tensors before that.
"""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

# Methods of `ProcessGroup`, under the names of all torch releases. Each writes its first argument.
_GATHERS = """allgather _allgather_base all_gather_single allgather_into_tensor_coalesced
    all_gather_single_coalesced""".split()  # noqa: SIM905
_OTHERS = """allreduce allreduce_coalesced reduce_scatter _reduce_scatter_base reduce_scatter_single
    reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced alltoall alltoall_base
    all_to_all_single recv""".split()  # noqa: SIM905
_UNKNOWN_TYPES = torch.int16, torch.uint16, torch.uint32, torch.uint64


def _tensors(nested):
    return [leaf.data for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _bytes(tensor):
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


class _Work:
    """Like NCCL's, it holds its tensors until the first wait."""

    def __init__(self, work, name, tensors, results):
        self._work, self._name, self._results = work, name, results
        self._watched = [(tensor, _bytes(tensor).clone()) for tensor in tensors]

    def wait(self, *args):
        if self._work is not None:
            self._work.wait(*args)
            with _disable_current_modes():
                for tensor, before in self._watched:
                    same = torch.equal(_bytes(tensor), before)
                    assert same, f"a tensor of {self._name} was written before the wait"
                for tensor, result in self._results:
                    tensor.copy_(result)
            self._work = self._watched = self._results = None
        return True


def _strict(name, stock):
    def call(group, *args):
        with _disable_current_modes():
            for tensor in (tensors := _tensors(args)):
                assert tensor.dtype not in _UNKNOWN_TYPES, f"NCCL has no {tensor.dtype}"
                order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
                assert tensor.permute(order).is_contiguous(), f"{name} got a strided tensor"
            if name == "broadcast" or not getattr(args[-1], "asyncOp", True):
                return stock(group, *args)
            copies = tree_map_only(torch.Tensor, lambda tensor: tensor.data.clone(), args)
            pairs = list(zip(tensors, _tensors(copies), strict=True))
            results = [] if name == "send" else pairs[: len(_tensors(args[0]))]
            for tensor, _ in results:
                _bytes(tensor).fill_(255)  # NaN, or -1
            for tensor, copy in pairs[len(results) :] if name in _GATHERS else ():
                tensor.copy_(copy)  # a gather in place leaves this rank's part as it is
            return _Work(stock(group, *copies), name, tensors, results)

    return call


def enforce():
    for name in (*_GATHERS, *_OTHERS, "send", "broadcast"):
        if stock := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, _strict(name, stock))
