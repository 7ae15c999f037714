"""What the caller asks of one forward: its samples, and whether to replay or record routes."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from megatron_moe_ext.checks import as_array
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Shard
from megatron_moe_ext.rollouts.routes import Routes
from megatron_moe_ext.rollouts.sample import Sample, partly_known, shared_prefix

if TYPE_CHECKING:
    from megatron_moe_ext.mcore.batch import Batch

Item = Sample | Routes | None


def checked(items: Any, *kinds: type) -> list[Any]:
    """`items` as a list with one of these kinds for each sequence."""
    if not isinstance(items, Sequence) or not items:
        raise MoeExtError(
            f"Pass a list with one {kinds[0].__name__} per sequence, not {items!r:.80}."
        )
    for i, item in enumerate(items):
        if not isinstance(item, kinds):
            raise MoeExtError(
                f"Sequence {i} is a {type(item).__name__}. Wrap its expert ids in Routes(...)."
            )
    return list(items)


def _counts(values: Any, what: str) -> list[int]:
    array = as_array(values)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu" or array.min() < 0:
        raise MoeExtError(
            f"Pass each sequence's {what} in a flat list of integers, not {values!r:.80}."
        )
    return list(array.tolist())


def sized(given: Sequence[int] | Sequence[Sample]) -> list[Sample]:
    """Samples from themselves, or from their numbers of tokens."""
    if isinstance(given, Sequence) and any(isinstance(item, Sample) for item in given):
        return checked(given, Sample)
    return [partly_known(length) for length in _counts(given, "number of tokens")]


def described(items: Sequence[Item], **lists: Any) -> list[Sample]:
    """Samples from the arguments of `replay`, whose `lists` say more about bare routes."""
    items = checked(items, Routes, Sample, type(None))
    for name, given in lists.items():
        if given is not None and (not isinstance(given, Sized) or len(given) != len(items)):
            raise MoeExtError(
                f"{name} is {given!r:.80}, for {len(items)} sequences. Pass one for each."
            )
        if given is not None and any(isinstance(item, Sample) for item in items):
            raise MoeExtError(f"A Sample says all about itself. Leave {name} out.")
    lengths, prompts, names = (lists.get(key) for key in ("lengths", "prompt_lengths", "names"))
    lengths = None if lengths is None else _counts(lengths, "number of tokens")
    prompts = [0] * len(items) if prompts is None else _counts(prompts, "prompt length")
    # A tensor's items would print as tensors.
    names = [""] * len(items) if names is None else getattr(names, "tolist", lambda: names)()
    samples = []
    for i, item in enumerate(items):
        if not isinstance(item, Sample):
            length = lengths[i] if lengths else item.num_tokens if item else 0
            if item and item.num_tokens != length:
                raise MoeExtError(
                    f"Sequence {i} has routes for {item.num_tokens} tokens, but {length} in "
                    "lengths. Pass both in batch order, and give each Routes its num_tokens."
                )
            item = partly_known(length, item, prompts[i], str(names[i]))
        samples.append(item)
    return samples


@dataclass(eq=False)
class Block:
    samples: list[Sample]
    token_index: Any
    replays: bool = False
    recorded: list[Routes] | None = None  # receives the routers' own top-k, if that is wanted
    # The failed sequences that came without a length.
    unsized: list[int] = field(default_factory=list)
    used: bool = False
    closed: bool = False  # whether the caller has gone on, and so is not waiting for `recorded`

    def __post_init__(self) -> None:
        if self.token_index is not None:
            self.token_index = as_array(self.token_index)
            if self.unsized:
                raise MoeExtError(
                    f"Sequence {self.unsized[0]} has no routes. With a token_index, pass lengths "
                    "too."
                )

    @property
    def steers(self) -> bool:
        return self.replays or self.recorded is not None

    def fill_room(self, batch: "Batch") -> None:
        """Let the unsized sequences fill their rows or slots."""
        room = batch.own_lengths() if self.unsized else []
        for i in (i for i in self.unsized if i < len(room)):  # the layout refuses a surplus
            self.samples[i] = partly_known(room[i], name=self.samples[i].name)

    def token_ids(self) -> np.ndarray:
        """All samples' tokens in order, with -1 for an unknown one."""
        return np.concatenate([sample.token_ids for sample in self.samples])

    def names(self, where: str = "") -> list[str]:
        return [sample.name or f"sequence {i}{where}" for i, sample in enumerate(self.samples)]

    def shared_tokens(self, shard: Shard) -> int:
        """How many tokens a `token_index` may leave out, as the sequence before holds them too."""
        if shard.cp_size == 1:  # this rank sees the whole index, and has checked it
            return sum(len(sample.token_ids) for sample in self.samples)
        return sum(shared_prefix(_identity(a), _identity(b)) for a, b in pairwise(self.samples))


def _identity(sample: Sample) -> np.ndarray:
    """A number for each token that is equal where two sequences are."""
    if sample.routes is None or sample.routes.token_ids is not None:
        return sample.token_ids
    return np.asarray(sample.routes.expert_ids.sum(axis=(1, 2)))
