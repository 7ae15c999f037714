"""Which token each router row holds, on one rank.

A *token index* is shaped like the rank's `input_ids`, `[b, s]`. It holds each token's offset in
the concatenated sequences, and -1 for padding. Routers see it sequence-first, cut once more by SP.

A *span* is the room that a packed batch gives one sequence, its padding included.

Shapes: b batch, s tokens after the CP slice, R router rows, L layers, K experts per token.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.routes import Routes, has_route, stored


@dataclass(frozen=True)
class Shard:
    """One rank's place in context parallelism (CP) and sequence parallelism (SP)."""

    cp_size: int = 1
    cp_rank: int = 0
    sp_size: int = 1
    sp_rank: int = 0
    contiguous_cp: bool = False


def _first(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def _cp_slice(spans: np.ndarray, shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """The span and the position in it of each token that this CP rank keeps of a packed stream."""
    parts = shard.cp_size if shard.contiguous_cp or shard.cp_size == 1 else 2 * shard.cp_size
    cut = spans.sum(keepdims=True) if shard.contiguous_cp else spans
    if (uneven := cut[cut % parts != 0]).size:
        raise MoeExtError(
            f"CP {shard.cp_size} cannot cut {uneven[0]} tokens in {parts} equal parts. "
            f"Pad to a multiple of {parts}, or pass token_index."
        )
    if shard.contiguous_cp or shard.cp_size == 1:
        size = spans.sum() // parts
        place = np.arange(shard.cp_rank * size, (shard.cp_rank + 1) * size)
        span = np.searchsorted(spans.cumsum(), place, side="right")
        return span, place - (spans.cumsum() - spans)[span]
    # Zigzag: rank r keeps parts r and parts-1-r of every span.
    sizes = np.repeat(spans // parts, 2)
    starts = sizes * np.tile([shard.cp_rank, parts - 1 - shard.cp_rank], len(spans))
    position = np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)
    return np.repeat(np.arange(len(spans)), 2 * spans // parts), position


def _require_room(lengths: np.ndarray, room: np.ndarray) -> None:
    # A trainer may leave out the last token, which predicts nothing.
    if (i := _first(lengths - 1 > room)) is not None:
        raise MoeExtError(
            f"Sequence {i} has {lengths[i]} tokens, but its place in the batch holds {room[i]}. "
            "Pass the routes in batch order, and truncate() them if the tokens were cut."
        )


def padded_index(
    lengths: Sequence[int], shape: tuple[int, int], shard: Shard, left_padded: str | None = None
) -> np.ndarray:
    """The token index `[b, s]` of a padded batch whose `input_ids` have `shape` here.

    `left_padded` says what ends at the right edge: "whole" sequences, or all "but the last" token.
    """
    if len(lengths) != shape[0]:
        raise MoeExtError(
            f"Got {len(lengths)} sequences for a batch of {shape[0]}. Pass one per row, or "
            "describe a packed batch with packed_seq_params or token_index."
        )
    length = np.array(lengths, dtype=np.int64)
    width = shape[1] * shard.cp_size
    _require_room(length, np.full(len(length), width))
    _, position = _cp_slice(np.array([width]), shard)
    if left_padded:
        fed = np.minimum(length - (left_padded != "whole"), width)
        position = position - (width - fed)[:, None]
    inside = (position >= 0) & (position < length[:, None])
    return np.where(inside, (length.cumsum() - length)[:, None] + position, -1)


def cp_positions(spans: Sequence[int], shard: Shard) -> np.ndarray:
    """`[s]`: the places that this CP rank keeps of a stream of spans of the given sizes."""
    return packed_index(spans, spans, shard)[0]


def packed_index(
    lengths: Sequence[int], spans: Sequence[int], shard: Shard, fed: Sequence[int] | None = None
) -> np.ndarray:
    """The token index `[1, s]` of sequences packed at the starts of spans of the given sizes.

    Spans beyond the last sequence are padding. `fed` is the trainer's own count of the tokens in
    each span, where it has one.
    """
    if len(lengths) > len(spans):
        raise MoeExtError(
            f"Got {len(lengths)} sequences, but packed_seq_params describes {len(spans)}. "
            "Pass this micro-batch's sequences only."
        )
    room = np.array(spans, dtype=np.int64)
    length = np.zeros_like(room)
    length[: len(lengths)] = lengths
    held = room if fed is None else np.array(fed)
    # Where the two differ, `fed` leaves out the padding, so it is the sequence's true length.
    if (i := _first((held != room) & (held != length) & (held != length - 1))) is not None:
        raise MoeExtError(
            f"Sequence {i} has {held[i]} tokens in cu_seqlens_q, but routes or a length for "
            f"{length[i]}. Pass one for every sequence, in batch order."
        )
    _require_room(length, held)
    span, position = _cp_slice(room, shard)
    offset = (length.cumsum() - length)[span] + position
    return np.where(position < np.minimum(length, held)[span], offset, -1)[None]


def check_index(token_index: np.ndarray, sequences: Sequence[np.ndarray], shard: Shard) -> None:
    """Refuse a caller's token index that cannot describe these sequences of token ids."""
    bounds = np.cumsum([0, *map(len, sequences)])
    total = bounds[-1]
    if token_index.dtype.kind not in "iu":
        raise MoeExtError(f"token_index holds {token_index.dtype} values. Pass integer offsets.")
    if token_index.size and (token_index.min() < -1 or token_index.max() >= total):
        raise MoeExtError(
            f"token_index runs from {token_index.min()} to {token_index.max()}, but the sequences "
            f"hold {total} tokens. Pass offsets into their concatenation, and -1 for padding."
        )
    uses = np.bincount(token_index[token_index >= 0].astype(np.int64), minlength=total)
    if (offset := _first(uses > 1)) is not None:
        raise MoeExtError(f"token_index holds offset {offset} twice. Use -1 for padding.")
    for i, tokens in enumerate(sequences if shard.cp_size == 1 else ()):
        left_out = uses[bounds[i] : bounds[i + 1]][:-1] == 0
        # A prompt may be fed once for several answers. Unknown tokens are all -1, and so match.
        prefix = int(np.logical_and.accumulate(left_out).sum())
        others = (j for j, other in enumerate(sequences) if len(other) and uses[bounds[j]])
        if prefix and any(np.array_equal(sequences[j][:prefix], tokens[:prefix]) for j in others):
            left_out[:prefix] = False
        if (position := _first(left_out)) is not None:
            raise MoeExtError(
                f"token_index leaves out offset {bounds[i] + position}, in sequence {i}. Offsets "
                "count all tokens of every sequence. Only its last token may be left out, and a "
                "prefix that another sequence has too."
            )


class Rows:
    """The token in each of a router's R rows.

    Attributes:
        padding_is_behind: Whether each sequence starts its row or span, and so sees no padding.
    """

    def __init__(
        self,
        token_index: np.ndarray,
        lengths: Sequence[int],
        shard: Shard,
        padding_is_behind: bool = True,
    ) -> None:
        self.padding_is_behind = padding_is_behind
        size = token_index.shape[1] // shard.sp_size
        local = token_index[:, shard.sp_rank * size : (shard.sp_rank + 1) * size]
        self.offset: np.ndarray = local.T.astype(np.int64).ravel()
        self.real: np.ndarray = self.offset >= 0
        self.lengths = list(lengths)
        self._bounds = np.cumsum([0, *lengths])

    @functools.cached_property
    def sequences(self) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """For each sequence with tokens here: its number, their rows and their positions."""
        rows = np.argsort(self.offset, kind="stable")
        cuts = np.searchsorted(self.offset[rows], self._bounds)
        parts = ((i, rows[cuts[i] : cuts[i + 1]]) for i in np.flatnonzero(np.diff(cuts)).tolist())
        return [(i, mine, self.offset[mine] - self._bounds[i]) for i, mine in parts]

    @functools.cached_property
    def sequence(self) -> np.ndarray:
        """`[R]`: each row's sequence, and 0 for padding."""
        return np.searchsorted(self._bounds[1:], self.offset, side="right") * self.real

    @functools.cached_property
    def position(self) -> np.ndarray:
        """`[R]`: each row's position in its sequence, and -1 for padding."""
        return np.asarray(self.offset - self._bounds[self.sequence])

    def of_sequence(self, values: ArrayLike) -> np.ndarray:
        """`[R]`: each row's item of `values`, which has one for every sequence."""
        return np.asarray(np.array(values)[self.sequence])

    def tokens(self) -> np.ndarray:
        """`[real rows, 2]`: the sequence and the position of each real row."""
        return np.stack([self.sequence, self.position], axis=1)[self.real]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """`[R]`: each row's item of `values`, which has one for every token, and -1 for padding."""
        return np.asarray(np.append(values, -1)[self.offset])

    def uncut_places(self, shape: tuple[int, int], spans: Sequence[int] | None) -> list[np.ndarray]:
        """`[R]`: each row's place in flattened token ids, for each uncut form that has `shape`."""
        forms, count = [], len(self.lengths)
        if shape[0] == count and shape[1] >= max(self.lengths):  # a sequence to a row
            forms.append(np.arange(count) * shape[1])
        elif shape[0] == 1:  # packed without padding, or with it
            sizes = [sizes for sizes in (self.lengths, spans) if sizes and sum(sizes) == shape[1]]
            forms += [np.cumsum([0, *part])[:count] for part in sizes]
        return [(self.of_sequence(starts) + self.position) * self.real for starts in forms]

    def expects_route(self) -> np.ndarray:
        """`[R]`: real rows but each sequence's last token, for which engines return no route."""
        return self.real & (self.position < self.of_sequence(self.lengths) - 1)

    def take(
        self,
        routes: Sequence[Routes | None],
        columns: Sequence[Sequence[int]],
        topk: int,
        num_experts: int,
    ) -> tuple[np.ndarray, bool]:
        """int16 `[L, K, R]`: the layer columns `columns[i]` of each `routes[i]`, in row order.

        Padding, sequences without routes and cells without K distinct experts are all -1. So is
        everything if an id is out of range, and the second result then is False.
        """
        layers, sources = (
            len(columns[0]),
            [None if item is None else stored(item) for item in routes],
        )
        dtype = np.result_type(np.int16, *{ids.dtype for ids in sources if ids is not None})
        cut = np.full((len(self.offset), layers, topk), -1, dtype)
        for i, rows, positions in self.sequences if layers else ():
            if (source := sources[i]) is None:
                continue
            if positions[-1] == len(source):  # the last token has no row
                rows, positions = rows[:-1], positions[:-1]
            first, last = columns[i][0], columns[i][-1]
            span = source[_fast(positions), first : last + 1]
            cut[_fast(rows)] = (
                span if last - first < layers else span[:, np.subtract(columns[i], first)]
            )
        sound = bool(cut.min(initial=0) >= -1 and cut.max(initial=0) < num_experts)
        # Rows last: every later pass, here and on the device, then runs along contiguous memory.
        ids = np.ascontiguousarray(cut.astype(np.int16, copy=False).transpose(1, 2, 0))
        layer, row = np.nonzero(
            ~has_route(ids, axis=1) & self.real if sound else ids[:, 0] * 0 == 0
        )
        ids[layer, :, row] = -1
        return ids, sound


def _fast(places: np.ndarray) -> np.ndarray | slice:
    """`places` as a slice if they are evenly spaced, since numpy copies those much faster."""
    step = places[1] - places[0] if len(places) > 1 else 0
    even = step > 0 and places[-1] - places[0] == step * (len(places) - 1)
    even = even and (places[1:] - places[:-1] == step).all()
    return slice(places[0], places[-1] + 1, step) if even else places


def padding_experts(rows: int, topk: int, num_experts: int, ep_size: int) -> np.ndarray:
    """`[K, rows]`: distinct experts for each padding row, dealt to the EP ranks in turn."""
    turn = np.arange(rows * topk).reshape(rows, topk).T
    per_rank = num_experts // ep_size
    return turn % ep_size * per_rank + turn // ep_size % per_rank


def count_routes(ids: np.ndarray, num_experts: int) -> np.ndarray:
    """`[L, 1 + E]` from `ids` `[L, ...]`. Missing routes come first."""
    # A shift within 16 bits is much faster than one in 64.
    shifted = (ids.astype(np.int16, copy=False) + np.int16(1)).view(np.uint16)
    return np.stack([np.bincount(layer.ravel(), minlength=1 + num_experts) for layer in shifted])
