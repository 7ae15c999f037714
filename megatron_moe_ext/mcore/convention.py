"""A layout that the trainer does not declare, as far as its batches show it.

Telling it takes a read from the device. So the first batch in which it matters settles it for the
model, and the proof of tokens holds every later batch to it.

Shapes: b batch, s tokens after the CP slice.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.sample import Sample

if TYPE_CHECKING:
    from megatron_moe_ext.mcore.batch import Batch

# Each question's answers, the usual one first. A left-padded row may leave its last token out.
_ANSWERS: dict[str, tuple[Any, ...]] = {
    "contiguous_cp": (False, True),
    "left_padded": (None, "whole", "but the last"),
}


class Convention:
    def __init__(self) -> None:
        self.settled: dict[str, Any] = {}

    def learn(self, batch: "Batch", samples: Sequence[Sample]) -> None:
        lengths = [len(sample.token_ids) for sample in samples]
        for question, answers in _ANSWERS.items():
            if question in self.settled or not batch.leaves_open(question, lengths):
                continue
            indices = {}
            for answer in answers:
                with suppress(MoeExtError):
                    indices[answer] = batch.index(lengths, **self.settled, **{question: answer})
            if indices:
                fit = _judge(batch, samples, by_position=question == "contiguous_cp")
                self.settled[question] = max(indices, key=lambda answer: fit(indices[answer]))


def _judge(
    batch: "Batch", samples: Sequence[Sample], by_position: bool
) -> Callable[[np.ndarray], tuple[bool, ...]]:
    """How well a token index `[b, s]` fits the batch, with the strongest evidence first."""
    fed, positions, padding = batch.read()
    tokens = np.concatenate([*(sample.token_ids for sample in samples), [-1]])
    places = np.concatenate([*(np.arange(len(sample.token_ids)) for sample in samples), [-1]])

    def equals(found: np.ndarray | None, wanted: np.ndarray) -> bool:
        return found is None or bool(((found == wanted) | (wanted < 0)).all())

    def fit(index: np.ndarray) -> tuple[bool, ...]:
        real = index >= 0
        proved = equals(fed, tokens[index]), padding is None or not (padding & real).any()
        if by_position:
            return *proved, equals(positions, places[index])
        # Routes that only leave out their last token look the same, unless some row is full.
        telling = fed is not None and batch.shard.cp_size == 1 and real.all(axis=1).any()
        return *proved, bool(telling and len(np.unique(np.asarray(fed)[~real])) == 1)

    return fit
