"""Which expert each slot of an inference engine holds.

Shapes: L = MoE layers, E = experts, S = slots. Slot `s` is on rank `s // (S / ranks)`.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import (
    MAX_LAYERS,
    MAX_RANKS,
    MAX_SLOTS,
    layer_numbers,
    load_array,
    whole_number,
)
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.files import PathLike, local_path
from megatron_moe_ext.loads import peak_over_mean
from megatron_moe_ext.placement.dispatch import Dispatch, Rule, ascend_turn
from megatron_moe_ext.placement.formats import read_contents, writer_for
from megatron_moe_ext.placement.rows import count_copies
from megatron_moe_ext.placement.shared import split_shared
from megatron_moe_ext.placement.table import FileContents, SlotTable, all_rows, distinct_by_rank


class Placement(SlotTable):
    """An immutable table `slot_to_expert` `[L, S]` in which every layer holds every expert.

    `layers` gives the model's own number, from 0, of each row, and `num_model_layers` counts the
    dense layers too. Either is None where it is unknown; neither is ever guessed. A table with
    `num_model_layers` rows and no `layers` has a row for every layer, dense or not.
    `mtp_rows` `[MTP layers, S]` are for the layers after the model's last, and only files use them.
    """

    @classmethod
    def default(
        cls,
        *,
        num_layers: int,
        num_experts: int,
        num_ranks: int,
        num_redundant: int = 0,
        num_shared_experts: int = 0,
    ) -> "Placement":
        """vllm-ascend's placement without a map: each rank holds a run of consecutive experts.

        `num_experts` counts routed experts. Shared ones get the ids after them, and one more slot
        on every rank, which they take in turn.
        """
        experts = whole_number("num_experts", num_experts, most=MAX_SLOTS)
        ranks = np.arange(whole_number("num_ranks", num_ranks, most=MAX_RANKS))
        slots = experts + whole_number("num_redundant", num_redundant, 0, most=MAX_SLOTS - experts)
        size, left = divmod(slots, len(ranks))
        if left:
            raise MoeExtError(
                f"{slots} slots do not divide over {num_ranks} ranks. Choose num_redundant so that "
                f"they do, such as {-experts % num_ranks}."
            )
        if size > experts:
            raise MoeExtError(
                f"A rank would have {size} slots for {experts} experts. Lower num_redundant."
            )
        whole_number("num_shared_experts", num_shared_experts, 0, most=num_ranks)
        first = ranks * (experts // num_ranks) + np.minimum(ranks, experts % num_ranks)
        first = np.where(ranks < experts, first, num_ranks - ranks)
        by_rank = (first[:, None] + np.arange(size)) % experts
        if num_shared_experts:
            by_rank = np.column_stack([by_rank, experts + ranks % num_shared_experts])
        table = np.tile(
            by_rank.ravel(), (whole_number("num_layers", num_layers, most=MAX_LAYERS), 1)
        )
        return cls(table, num_ranks=num_ranks)

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        num_ranks: int | None = None,
        num_experts: int | None = None,
        layers: Iterable[int] | None = None,
        num_model_layers: int | None = None,
        num_mtp_layers: int = 0,
    ) -> "Placement":
        """Read a file of any format that `save` writes. The content decides which it is.

        Only vllm-ascend's files record `num_ranks`. `layers` names the model's MoE layers: it
        picks their rows, or numbers the rows of a vllm-ascend file. What both you and the file
        state must agree. TensorRT-LLM's layers from `num_model_layers` on become `mtp_rows`, and
        so do the last `num_mtp_layers` rows of a vllm-ascend file.
        """
        found = read_contents(path)
        with naming(path):
            return from_contents(
                found, num_ranks, num_experts, layers, num_model_layers, num_mtp_layers
            )

    def save(self, path: PathLike, format: str) -> None:
        """Write atomically, as "trtllm", "sglang", "ascend" or "fastdeploy"."""
        path = local_path(path)
        writer_for(path, format).write(self, path)

    def with_layers(
        self, layers: Iterable[int], num_model_layers: int | None = None
    ) -> "Placement":
        """The same table, with the model's number for each row, as most formats need."""
        return Placement(
            self.slot_to_expert,
            num_ranks=self.num_ranks,
            num_experts=self.num_experts,
            layers=layers,
            num_model_layers=self.num_model_layers
            if num_model_layers is None
            else num_model_layers,
            mtp_rows=self.mtp_rows,
        )

    def imbalance(
        self,
        load: ArrayLike,
        *,
        dispatch: Rule = "sglang",
        num_nodes: int | None = None,
        tp_size: int = 1,
    ) -> np.ndarray:
        """Busiest rank over mean rank `[L]` under `load` `[L, E]`. It is 1 without any load.

        `load` may leave vllm-ascend's shared experts out. The rest is as in `plan_placement`.
        """
        load = load_array("load", load)
        table = split_shared(self, load.shape[-1] if load.ndim else 0)[0][
            : len(self.slot_to_expert)
        ]
        if load.shape != (shape := (len(table), int(table.max()) + 1)):
            raise MoeExtError(
                f"load has the shape {list(load.shape)}. This placement needs {list(shape)}."
            )
        engine = Dispatch.checked(dispatch, self.num_ranks, num_nodes, tp_size)
        return peak_over_mean(engine.rank_loads(table, load))

    def expert_map(self, rank: int) -> np.ndarray:
        """vllm-ascend's int32 `[L, E]`: each expert's slot within `rank`, or -1."""
        local = distinct_by_rank(self)[: len(self.slot_to_expert), self._rank(rank)]
        result = np.full((len(local), self.num_experts), -1, np.int32)
        np.put_along_axis(result, local, np.arange(local.shape[1]), axis=1)
        return result

    def log2phy(self, rank: int, *, tp_size: int = 1) -> np.ndarray:
        """vllm-ascend's int32 `[L, E]`: the global slot to which `rank` sends each expert."""
        distinct_by_rank(self)
        experts = np.arange(self.num_experts)
        turn = ascend_turn(self._rank(rank), experts, whole_number("tp_size", tp_size))
        copies = count_copies(self.slot_to_expert, self.num_experts)
        slots = np.argsort(self.slot_to_expert, axis=1, kind="stable").astype(np.int32)
        return np.take_along_axis(slots, copies.cumsum(1) - copies + turn % copies, axis=1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        rows, slots = self.slot_to_expert.shape
        return (
            f"<Placement of {self.num_experts} experts in {slots} slots on {self.num_ranks} "
            f"ranks, {rows} layers>"
        )

    def _key(self) -> tuple[object, ...]:
        shape, rows = self.slot_to_expert.shape, all_rows(self).tobytes()
        return shape, rows, self.num_ranks, self.layers, self.num_model_layers

    def _rank(self, rank: int) -> int:
        return whole_number("rank", rank, 0, most=self.num_ranks - 1)


def from_contents(
    found: FileContents,
    num_ranks: int | None,
    num_experts: int | None,
    layers: Iterable[int] | None,
    num_model_layers: int | None,
    num_mtp_layers: int,
) -> Placement:
    """`Placement.load` of a file that has been read."""
    num_ranks = _agreed("num_ranks", num_ranks, found.num_ranks)
    if num_ranks is None:
        raise MoeExtError("this format does not record the number of ranks. Pass num_ranks.")
    num_model_layers = _agreed("num_model_layers", num_model_layers, found.num_model_layers)
    table, numbers, mtp_rows = found.select(
        None if layers is None else layer_numbers(layers, None),
        num_model_layers,
        whole_number("num_mtp_layers", num_mtp_layers, 0),
    )
    placement = Placement(
        table,
        num_ranks=num_ranks,
        num_experts=_agreed("num_experts", num_experts, found.num_experts),
        layers=numbers,
        num_model_layers=num_model_layers,
        mtp_rows=mtp_rows,
    )
    if found.distinct:
        distinct_by_rank(placement)
    return placement


def _agreed(name: str, given: int | None, found: int | None) -> int | None:
    if given is not None and found not in (None, given := whole_number(name, given)):
        raise MoeExtError(
            f"the file has {name}={found}, not {given}. Give a file for this model and engine."
        )
    return found if given is None else given
