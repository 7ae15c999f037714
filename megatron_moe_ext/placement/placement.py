"""Which expert each slot of an inference engine holds."""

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
    """An immutable table of the logical expert in each physical slot of an inference engine.

    Slot `s` is on rank `s // (slots / num_ranks)`, and every layer must hold every expert. Each
    argument is also an attribute. Layer numbers are never guessed: what is unknown stays None.

    Args:
        slot_to_expert: Expert ids `[MoE layers, slots]`. With `num_model_layers` and no `layers`,
            it has rows for dense layers too.
        num_ranks: The engine's EP size.
        num_experts: By default, the highest id is the last expert.
        layers: The model's own number of each row, from 0.
        num_model_layers: The model's layer count, dense ones included.
        mtp_rows: `[MTP layers, slots]`, for the engine's layers after the model's last.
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
        """Read a file of any format that `save` writes. Its keys decide which it is.

        What both you and the file state must agree. A missing or out-of-range expert is an error,
        and so is an expert twice on a rank in an `ascend` file, where it misroutes tokens.

        Args:
            path: The file. No object in it is ever unpickled.
            num_ranks: The engine's EP size, which only `ascend` files record.
            num_experts: By default, the highest id is the last expert.
            layers: The MoE layers. It picks their rows, or numbers those of an `ascend` file.
            num_model_layers: A `trtllm` file's layers from this one on become `mtp_rows`.
            num_mtp_layers: So many last rows of an `ascend` file become `mtp_rows`.
        """
        found = read_contents(path)
        with naming(path):
            return from_contents(
                found, num_ranks, num_experts, layers, num_model_layers, num_mtp_layers
            )

    def save(self, path: PathLike, format: str) -> None:
        """Write atomically, as `sglang` (.json, .pt), `trtllm` (.yaml), `ascend` or `fastdeploy`.

        The last two are .json. All but `ascend` need the layer numbers of `with_layers`. `sglang`
        and `fastdeploy` need `num_model_layers` too, and leave `mtp_rows` out with a warning.
        """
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
        """Each layer's busiest rank over its mean rank, under `load` `[MoE layers, experts]`.

        Give the same keywords as to `plan_placement`. `load` may leave vllm-ascend's shared experts
        out. A layer without load gives 1.
        """
        load = load_array("load", load)
        routed, _ = split_shared(self, load.shape[-1] if load.ndim else 0)
        table = routed[: len(self.slot_to_expert)]
        if load.shape != (shape := (len(table), int(table.max()) + 1)):
            raise MoeExtError(
                f"load has the shape {list(load.shape)}. This placement needs {list(shape)}."
            )
        engine = Dispatch.checked(dispatch, self.num_ranks, num_nodes, tp_size)
        return peak_over_mean(engine.rank_loads(table, load))

    def expert_map(self, rank: int) -> np.ndarray:
        """vllm-ascend's int32 `[layers, experts]`: each expert's slot within `rank`, or -1."""
        local = distinct_by_rank(self)[: len(self.slot_to_expert), self._rank(rank)]
        result = np.full((len(local), self.num_experts), -1, np.int32)
        np.put_along_axis(result, local, np.arange(local.shape[1]), axis=1)
        return result

    def log2phy(self, rank: int, *, tp_size: int = 1) -> np.ndarray:
        """vllm-ascend's int32 `[layers, experts]`: the global slot where `rank` sends each one."""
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
