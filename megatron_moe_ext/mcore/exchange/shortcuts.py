"""Which of the shortcuts one model can take, and their installation."""

import functools
import weakref
from collections.abc import Callable, Sequence

from megatron_moe_ext.mcore.exchange import combine, fillers, splits
from megatron_moe_ext.mcore.micro_batch import Current, Part
from megatron_moe_ext.mcore.model import Chunk
from megatron_moe_ext.overrides import Overrides


class Shortcuts:
    """It goes by the layers' settings alone, so the ranks of a pipeline stage decide alike.

    Attributes:
        parts: Those that must begin before the ranks exchange their counts.
    """

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        layers = [layer for chunk in chunks for layer in chunk.layers]
        self._splits, self._skips = (
            all(map(can, layers)) for can in (splits.can_split, combine.can_skip)
        )
        self._fills = self._splits and all(map(fillers.can_fill, layers))
        by_number = {chunk.number: weakref.ref(chunk) for chunk in chunks}
        self.parts: list[Callable[[], Part]] = [fillers.Fillers] * self._fills
        self.parts += [functools.partial(combine.Combine, by_number)] * self._skips

    def __bool__(self) -> bool:
        return self._splits or self._skips

    def install(self, overrides: Overrides, chunk: Chunk, current: Current) -> None:
        for index, layer in enumerate(chunk.layers):
            if self._splits:
                splits.install(overrides, layer, index, current)
            if self._fills:
                fillers.install(overrides, layer, current)
            if self._skips:
                combine.install(overrides, chunk, index, current)
