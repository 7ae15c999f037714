"""The proof that a forward got its samples' tokens, each in the row where its route goes.

Shapes: R router rows, n ways to read `input_ids`.
"""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from megatron_moe_ext.diagnosis.tokens import WrongToken, wrong_tokens
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.layout import Rows
from megatron_moe_ext.mcore.micro_batch import MicroBatch, Part
from megatron_moe_ext.mcore.step import require

_TEXT_IN_PADDING = (
    "The batch holds text where the sequences that you passed leave only padding. Pass one Routes "
    "or length for every sequence, with all its tokens. If your padding is on the left or is not "
    "one repeated token, pass token_index."
)


@dataclass(frozen=True)
class _Comparison:
    rows: Rows
    names: list[str]
    expected: np.ndarray  # [R], with -1 where nothing is known
    fed: Tensor  # [n, R]

    def differences(self) -> list[WrongToken]:
        """Each sample's first wrong token on this rank. Waits for the device."""
        readings = self.fed.cpu().numpy()
        wrongs = (readings != self.expected) & (self.expected >= 0)
        fed, wrong = (values[wrongs.sum(1).argmin()] for values in (readings, wrongs))
        found = []
        for i, rows, positions in self.rows.sequences:
            if len(places := np.flatnonzero(wrong[rows])):
                at, row = int(positions[places[0]]), rows[places[0]]
                found.append(WrongToken(self.names[i], at, int(self.expected[row]), int(fed[row])))
        return found


class Proof(Part):
    """It compares on the device, and the result travels in the step's reduction."""

    def begin(self, micro_batch: MicroBatch) -> None:
        block, rows, batch = micro_batch.block, micro_batch.rows, micro_batch.batch
        if block is None or rows is None:
            return
        expected, fed = rows.spread(block.token_ids()), batch.tokens(rows)
        step, tally, forward = micro_batch.step, micro_batch.tally, micro_batch.forward
        proved = 0 if fed is None else np.count_nonzero(expected >= 0)
        if block.steers and block.token_index is None:
            require(step, batch.has_text_in_padding(rows), _TEXT_IN_PADDING)
        if fed is not None and proved:
            names = forward.names if forward else block.names()
            comparison = _Comparison(rows, names, expected, fed)
            if step is not None:
                wanted = micro_batch.on_device(expected)
                step.add(wrong_tokens=torch.logical_and(fed != wanted, wanted >= 0).sum(1).min())
                step.wrong_tokens.append(comparison.differences)
            elif found := comparison.differences():
                raise MoeExtError(str(wrong_tokens(found)))
        if tally is None or forward is None or not batch.counted:
            return
        if block.replays and micro_batch.chunk_number == 0:  # later stages do not use their ids
            tally.add(proved=proved, provable=np.count_nonzero(rows.real))
        # A stage without input_ids is proved through the first, by having the same layout.
        digest = zlib.crc32(
            rows.offset.tobytes(), zlib.crc32(repr((forward.first, rows.lengths)).encode())
        )
        tally.add_rows("layouts", micro_batch.chunk_number, np.array([digest * block.replays]))
        ranks = batch.shard.cp_size * batch.shard.sp_size
        most = sum(max(length - 1, 0) for length in rows.lengths)
        least = most if block.token_index is None else most - block.shared_tokens(batch.shard)
        tally.add(found=rows.expects_route().sum(), most=most / ranks, least=least / ranks)
