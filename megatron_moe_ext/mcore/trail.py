"""Marks on the autograd graph, by which a layer that is recomputed finds its micro-batch.

Each layer's input is marked in the forward. A recompute, whichever checkpoint starts it and
wherever the loss was taken, runs inside a node of that graph, and the nearest mark upstream of the
node is its own. The marks also keep a micro-batch alive for exactly as long as its graph.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from megatron_moe_ext.mcore.internals import node_number

T = TypeVar("T")


def _upstream(node: Node, stop: Callable[[Node], object] = lambda _: False) -> Iterator[Node]:
    """`node` and those that it came from, nearest first, and none behind a `stop`."""
    queue, seen = deque([node]), {node}
    while queue:
        if not stop(node := queue.popleft()):
            yield node
            for parent, _ in node.next_functions:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    queue.append(parent)


class Trail(Generic[T]):
    def __init__(self) -> None:
        self._key = object()

    def _marks(self, node: Node) -> list[tuple[int, T]]:
        return node.metadata.setdefault(self._key, [])  # type: ignore[attr-defined]

    def mark(self, hidden: Tensor, output: object, value: T, since: int) -> None:
        """Leave `value` for the nodes between `hidden` and `output`, numbered from `since` on."""
        if hidden.requires_grad:
            nodes = [hidden.grad_fn or get_gradient_edge(hidden).node]
        else:  # all before this layer is frozen, so its own nodes are the first
            output = output[0] if isinstance(output, tuple) else output
            last = getattr(output, "grad_fn", None)
            mine = _upstream(last, self._marks) if last else ()
            nodes = [node for node in mine if node.next_functions]  # parameters outlive the graph
        for node in nodes:
            self._marks(node).append((since, value))

    def find(self, running: Node) -> T:
        """Raises `LookupError` if there is no mark."""
        number = node_number(running)
        for node in _upstream(running):
            # Two forwards may share an input, or one may take the other's output.
            for since, value in reversed(self._marks(node)):
                if since <= number:
                    return value
        raise LookupError
