"""A model of CUDA's streams and allocator, which finds races with no GPU.

Each stream knows how far it has waited for every other. Two uses of the same bytes, one of them a
write, must be in order. So must every use of a buffer and its return to the stream that made it.
"""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Stream:
    def __init__(self, name):
        self.name, self.seen = name, Counter()

    def wait_stream(self, other):
        self.seen |= other.seen


class Streams(TorchDispatchMode):
    """Watches the replicas' buffers and `main_grad`, with DDP built on a side stream."""

    def __init__(self, ddp, patch):
        super().__init__()
        self.current = self._compute = Stream("compute")
        self._side, self._uses, self.races = Stream("DDP"), {}, set()
        for buffer in ddp.expert_parallel_buffers:
            self._uses[id(buffer.grad_data.untyped_storage())] = []
        for node in ddp.grad_accs:  # autograd runs these on the stream that made them
            node.register_prehook(self._to_side)
            node.register_hook(lambda *_: setattr(self, "current", self._compute))
        self._exchange, reduce = dist.all_to_all_single, dist.all_reduce

        def all_reduce(tensor, *args, **kwargs):
            self._use(tensor, self.current, "all_reduce", writes=True)
            return reduce(tensor, *args, **kwargs)

        patch.setattr(torch.cuda, "current_stream", lambda device=None: self.current)
        patch.setattr(torch.cuda, "stream", self._on)
        patch.setattr(dist, "all_to_all_single", self._all_to_all)
        patch.setattr(dist, "all_reduce", all_reduce)

    def _to_side(self, _):
        self.current = self._side
        self._side.wait_stream(self._compute)
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: self._compute.wait_stream(self._side))

    @contextmanager
    def _on(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def _all_to_all(self, incoming, outgoing, *args, **kwargs):
        work = self._exchange(incoming, outgoing, *args, **kwargs)
        if outgoing.dtype != torch.uint8:
            return work
        (link := Stream("NCCL")).wait_stream(self.current)
        self._use(incoming, link, "receive", writes=True)
        self._use(outgoing, link, "send", writes=False)

        def wait(stock=work.wait):
            self.current.wait_stream(link)
            stock()

        return type("Work", (), {"wait": staticmethod(wait)})

    def _use(self, tensor, stream, what, writes):
        uses = self._uses.get(id(tensor.untyped_storage()))
        if uses is None or not tensor.numel():
            return
        start = tensor.storage_offset() * tensor.element_size()
        stop = start + tensor.nbytes
        for other, time, name, wrote, low, high in uses:
            if (writes or wrote) and low < stop and start < high and stream.seen[other] < time:
                self.races.add(f"{what} on {stream.name} races with {name} on {other.name}")
        stream.seen[stream] += 1
        uses.append((stream, stream.seen[stream], what, writes, start, stop))

    def _free(self, key, owner):
        for other, time, name, *_ in self._uses.pop(key):
            if owner.seen[other] < time:
                self.races.add(f"{owner.name} gets a buffer back during {name} on {other.name}")

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.overloadpacket.__name__
        if name == "empty" and result.dtype == torch.uint8:
            self._uses[key := id(result.untyped_storage())] = []
            weakref.finalize(result.untyped_storage(), self._free, key, self.current)
        for place, tensor in enumerate(() if function.is_view else tree_leaves(args)):
            if isinstance(tensor, torch.Tensor):
                self._use(tensor, self.current, name, writes=place == 0 and name.endswith("_"))
        return result
