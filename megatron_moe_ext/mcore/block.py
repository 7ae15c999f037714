"""What a `replay`, `record` or `live` block asks of its forward, and its checks."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.mcore.model import Topology
from megatron_moe_ext.rollouts.payload import as_array
from megatron_moe_ext.rollouts.routes import Routes


def checked_routes(routes: Sequence[Routes | None], optional: bool = False) -> list[Routes]:
    """The items that are not None, which only `optional` allows."""
    if not isinstance(routes, Sequence) or not routes:
        raise MoeExtError(f"Pass a list with one Routes per sequence, not {routes!r:.80}.")
    for i, item in enumerate(routes):
        if not isinstance(item, Routes) and not (optional and item is None):
            raise MoeExtError(
                f"Sequence {i} is a {type(item).__name__}. Wrap its expert ids in Routes(...)."
            )
    return [item for item in routes if item is not None]


def _checked_lengths(lengths: Sequence[int], what: str) -> list[int]:
    array = as_array(lengths)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu" or array.min() < 0:
        raise MoeExtError(
            f"Pass each sequence's {what} in a flat list of integers, not {lengths!r:.80}."
        )
    return list(array.tolist())


def _plain(values: Sequence[object]) -> Sequence[object]:
    return getattr(values, "tolist", lambda: values)()  # a tensor's items print as tensors


@dataclass(eq=False)
class Block:
    lengths: list[int]
    token_index: np.ndarray | None
    routes: list[Routes] | None = None
    prompt_lengths: list[int] | None = None
    names: list[str] | None = None
    # The sequences that came with neither routes nor a length.
    unsized: list[int] = field(default_factory=list)
    # Receives the routers' own choices, if they are wanted.
    recorded: list[Routes] | None = None
    used: bool = False
    closed: bool = False

    @classmethod
    def of(cls, lengths: Sequence[int], token_index: ArrayLike | None) -> "Block":
        index = None if token_index is None else as_array(token_index)
        return cls(_checked_lengths(lengths, "number of tokens"), index)

    @classmethod
    def replaying(
        cls,
        routes: Sequence[Routes | None],
        topology: Topology,
        token_index: ArrayLike | None,
        lengths: Sequence[int] | None,
        prompt_lengths: Sequence[int] | None,
        names: Sequence[object] | None,
    ) -> "Block":
        checked_routes(routes, optional=True)
        for name, given in dict(
            lengths=lengths, prompt_lengths=prompt_lengths, names=names
        ).items():
            if given is not None and (not isinstance(given, Sized) or len(given) != len(routes)):
                raise MoeExtError(
                    f"{name} is {given!r:.80}, for {len(routes)} sequences. Pass one for each."
                )
        known = [item.num_tokens if item else 0 for item in routes]
        block = cls.of(known if lengths is None else lengths, token_index)
        block.unsized = [i for i, item in enumerate(routes) if item is None and lengths is None]
        if block.unsized and token_index is not None:
            raise MoeExtError(
                f"Sequence {block.unsized[0]} has no routes. With a token_index, pass lengths too."
            )
        block.routes = []
        for i, (item, length) in enumerate(zip(routes, block.lengths, strict=True)):
            if item and item.num_tokens != length:
                raise MoeExtError(
                    f"Sequence {i} has routes for {item.num_tokens} tokens, but {length} in "
                    "lengths. Pass both in batch order, and give each Routes its num_tokens."
                )
            block.routes.append(item or topology.no_routes(length))
        if prompt_lengths is not None:
            block.prompt_lengths = _checked_lengths(prompt_lengths, "prompt length")
        block.names = None if names is None else [str(name) for name in _plain(names)]
        return block

    @property
    def steers(self) -> bool:
        return self.routes is not None or self.recorded is not None

    def fill_room(self, room: list[int], topology: Topology) -> None:
        """Let the unsized sequences fill their rows or slots, which hold `room` tokens."""
        assert self.routes is not None
        for i in (i for i in self.unsized if i < len(room)):  # the layout refuses a surplus
            self.lengths[i], self.routes[i] = room[i], topology.no_routes(room[i])
