"""What travels between ranks: counts and plans, weights to replicas, and gradients home.

Each transfer is one all-to-all over the EP ranks, so all of them must start the same ones in the
same order. Waiting for one is a rank's own affair.

The rule for streams: buffers are made, awaited, read and freed on the stream that runs the experts,
and a `Transfer` holds them until it is awaited. A wait orders no other stream, and freed memory
goes straight back to the stream that made it. So a caller on another stream, as DDP's gradient hook
may be, comes in through `on_stream`. And as that hook adds to `main_grad` on its own stream, every
addition of ours goes through `add_to_main_grad`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from megatron_moe_ext.mcore import internals

_ALIGNMENT = 16  # bytes, for the matrix kernels
_accumulating: set[torch.cuda.Stream] = set()  # the streams on which DDP's hooks have run


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run on `stream`, after the caller's earlier work and before its later work."""
    stream.wait_stream(caller := torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    caller.wait_stream(stream)


def watch_accumulation(parameter: Tensor) -> None:
    """Learn on which stream autograd hands this parameter's gradient to DDP."""
    node = get_gradient_edge(parameter).node
    if __name__ not in (marks := cast(dict, node.metadata)):
        marks[__name__] = node.register_prehook(
            lambda _: _accumulating.add(torch.cuda.current_stream())
        )


def add_to_main_grad(parameter: Tensor, gradient: Tensor) -> None:
    for stream in _accumulating:
        torch.cuda.current_stream().wait_stream(stream)
    parameter.main_grad.add_(gradient)  # type: ignore[attr-defined]


class Packing:
    """How one expert's tensors, whose types may differ, lie in a row of bytes."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self._parts, self._nbytes, self._device = [], 0, like[0].device
        for tensor in like:
            self._parts.append((slice(self._nbytes, self._nbytes + tensor.nbytes), tensor))
            self._nbytes += tensor.nbytes + -tensor.nbytes % _ALIGNMENT

    def empty(self, rows: int) -> Tensor:
        return torch.empty(rows, self._nbytes, dtype=torch.uint8, device=self._device)

    def unpack(self, rows: Tensor) -> list[Tensor]:
        """The tensors of each row in turn."""
        return [row[at].view(t.dtype).view(t.shape) for row in rows for at, t in self._parts]

    @torch.no_grad()
    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        rows = self.empty(len(tensors) // len(self._parts))
        for place, tensor in zip(self.unpack(rows), tensors, strict=True):
            place.copy_(tensor)
        return rows


class Transfer:
    """Rows of bytes on their way.

    Attributes:
        deliveries: Set by the caller: each destination, with what will have arrived for it.
    """

    def __init__(
        self,
        what: str,
        incoming: Tensor,
        outgoing: Tensor,
        splits: Sequence[list[int]],
        group: dist.ProcessGroup,
    ) -> None:
        self._what, self.nbytes, self._buffers = what, outgoing.nbytes, [incoming, outgoing]
        self._work = dist.all_to_all_single(incoming, outgoing, splits[0], splits[1], group, True)
        self.deliveries: list[tuple[Tensor, Tensor]] = []

    def take(self, destinations: set[Tensor] | None = None) -> list[tuple[Tensor, Tensor]]:
        """Wait for the deliveries to these destinations, or for all, and hand them out once."""
        wanted = {at for at, _ in self.deliveries} if destinations is None else destinations
        taken = [pair for pair in self.deliveries if pair[0] in wanted]
        self.deliveries = [pair for pair in self.deliveries if pair[0] not in wanted]
        if self._work is not None and (destinations is None or taken):
            with internals.profiled(f"wait_for_{self._what}"):
                self._work.wait()
            self._work, self._buffers = None, []
        return taken


class Replicas:
    """One layer's replicas on all EP ranks, and the weights of those that this rank holds.

    The weights' memory can be dropped and filled again under the autograd graph that refers to it.

    Attributes:
        experts: `[ranks, spare slots]`, each slot's expert or -1. A row is in rising order.
        home: The parameters of each of this rank's own experts.
        mine: The experts in this rank's filled slots.
        resident: Whether the weights are here or on their way. It is the same on all ranks.
    """

    def __init__(
        self,
        experts: np.ndarray,
        home: list[list[Tensor]],
        group: dist.ProcessGroup,
        kept: "Replicas | None",
    ) -> None:
        """What a rank has among the `kept` replicas is copied from there, and not sent again."""
        self.experts, self.home, self.resident = experts, home, False
        self.mine: list[int] = [expert for expert in experts[group.rank()].tolist() if expert >= 0]
        self._group, self._kept, self._packing = group, kept, Packing(home[0])
        self._rows: Tensor | None = None

    def traffic(self, slots: np.ndarray | bool = True) -> tuple[list[int], list[int], list[int]]:
        """The local experts for these `slots`, and how many come from and go to each rank."""
        filled, me = slots & (self.experts >= 0), self._group.rank()
        owner, local = np.divmod(self.experts, len(self.home))
        outgoing = filled & (owner == me)
        incoming = np.bincount(owner[me, filled[me]], minlength=len(filled))
        return local[outgoing].tolist(), incoming.tolist(), outgoing.sum(axis=1).tolist()

    def send(self) -> int:
        """Start to fill the slots. Returns the bytes that this rank sends."""
        if self._rows is None:
            self._rows = self._packing.empty(len(self.mine))
        self._rows.untyped_storage().resize_(self._rows.nbytes)
        rows, missing, found = self._rows.data, True, {}  # autograd must not see the refill
        if (kept := self._kept) is not None and kept.resident:
            missing = (self.experts[:, :, None] != kept.experts[:, None]).all(axis=2)
            found = dict(zip(kept.mine, kept.wait(), strict=True))
        local, *splits = self.traffic(missing)
        incoming = rows if sum(splits[0]) == len(rows) else self._packing.empty(sum(splits[0]))
        outgoing = self._packing.pack([p for expert in local for p in self.home[expert]])
        self._way = Transfer("weights", incoming, outgoing, splits, self._group)
        if incoming is not rows:
            arrivals = iter(incoming)
            sources = [found[expert] if expert in found else next(arrivals) for expert in self.mine]
            self._way.deliveries = list(zip(rows, sources, strict=True))
        self.resident = True
        return self._way.nbytes

    def wait(self) -> Tensor:
        """This rank's replicas as rows of bytes."""
        assert self._rows is not None
        for row, weights in self._way.take():
            row.copy_(weights)
        return self._rows.data

    def weights(self) -> list[Tensor]:
        """The parameters of this rank's replicas in turn."""
        return [weight.detach() for weight in self._packing.unpack(self.wait())]

    def drop(self) -> None:
        if self.resident:
            self.wait().untyped_storage().resize_(0)
            self.resident = False

    def send_home(self, gradients: list[Tensor], trainable: list[int]) -> Transfer:
        """Start the return of the parameters with these places, of each replica in turn."""
        packing = Packing([self.home[0][place] for place in trainable])
        local, *splits = self.traffic()
        incoming = packing.empty(len(local))
        way = Transfer("gradients", incoming, packing.pack(gradients), splits[::-1], self._group)
        parameters = [self.home[expert][place] for expert in local for place in trainable]
        pairs = zip(parameters, packing.unpack(incoming), strict=True)
        way.deliveries = [pair for pair in pairs if pair[0].requires_grad]
        return way
