"""How far the trainer is from the engine, in log-probs and in routes."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from megatron_moe_ext.checks import is_sequence, number_array
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.rollouts.routes import Routes, has_route, written_layers

_EXTREME_RATIOS = (2, 5, 10)


def _sequences(name: str, values: Any) -> list[np.ndarray]:
    """The rows of an array, the items of a list of sequences of any lengths, or one sequence."""
    if isinstance(values, list | tuple) and values and is_sequence(values[0]):
        return [number_array(name, row, kinds="iufb", no_rows=True) for row in values]
    array = number_array(name, values, kinds="iufb", no_rows=True)
    return list(array) if array.ndim > 1 and len(array) else [array]


def counted_logprobs(
    trainer_logprobs: ArrayLike, rollout_logprobs: ArrayLike, mask: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both sides' log-probs where the mask is set, and the sequence of each. All are `[N]`."""
    given = {"the trainer's log-probs": trainer_logprobs, "the rollout's": rollout_logprobs}
    given |= {} if mask is None else {"the mask": mask}
    sides = [_sequences(*item) for item in given.items()]
    for row, shapes in enumerate(zip_longest(*(map(np.shape, side) for side in sides))):
        if len(set(shapes)) > 1:
            found = ", ".join(f"{size} in {name}" for name, size in zip(given, shapes, strict=True))
            raise MoeExtError(f"Sequence {row} has the shapes {found}. Pass one shape.")
    trainer, rollout, *masks = (np.concatenate(side, axis=None, dtype=float) for side in sides)
    if not np.isin(masks, (0, 1)).all():
        raise MoeExtError("The mask holds values other than 0 and 1. Pass booleans.")
    counted = masks[0] == 1 if masks else slice(None)
    numbers = np.arange(len(sides[0])).repeat([row.size for row in sides[0]])
    return trainer[counted], rollout[counted], numbers[counted]


def mismatch_metrics(
    trainer_logprobs: ArrayLike, rollout_logprobs: ArrayLike, mask: ArrayLike | None = None
) -> dict[str, float]:
    """Compare the trainer's and the engine's log-probs of the same generated tokens.

    The arguments have one shape, as arrays, tensors or lists of sequences. They are copied to the
    host and not reduced over ranks. With d = trainer - rollout where `mask` is set, the keys are:

    - `k3_kl`: the mean of exp(d) - 1 - d, which is the k3 estimate of the KL divergence.
    - `max_logprob_gap`: the largest absolute d.
    - `extreme_share_2`, `_5` and `_10`: the share of tokens whose probabilities differ by more than
      that factor.

    A NaN among the counted tokens, or no token to count, makes every figure NaN.
    """
    trainer, rollout, _ = counted_logprobs(trainer_logprobs, rollout_logprobs, mask)
    with np.errstate(over="ignore", invalid="ignore"):
        d = trainer - rollout
        if not d.size:
            d = np.array([np.nan])
        gap = np.abs(d)
        metrics = {"k3_kl": float((np.expm1(d) - d).mean()), "max_logprob_gap": float(gap.max())}
    for ratio in _EXTREME_RATIOS:
        share = np.nan if np.isnan(d).any() else (gap > np.log(ratio)).mean()
        metrics[f"extreme_share_{ratio}"] = float(share)
    return metrics


def route_agreement(a: Routes | Sequence[Routes], b: Routes | Sequence[Routes]) -> float:
    """The share of (token, layer) pairs in which `a` and `b` hold the same set of experts.

    Takes one sequence or a list on each side. Counts the pairs with a route on both sides,
    except each sequence's last token, and is NaN if there are none. Where one side has rows
    for dense layers and the other has not, those empty layers are passed over.
    """
    left, right = ([side] if isinstance(side, Routes) else side for side in (a, b))
    if len(left) != len(right):
        raise MoeExtError(
            f"Got {len(left)} and {len(right)} sequences. Pass the same on each side."
        )
    equal = total = 0
    for number, pair in enumerate(zip(left, right, strict=True)):
        narrow, wide = sorted((routes.expert_ids[:-1] for routes in pair), key=lambda x: x.shape[1])
        if len(wide) == len(narrow) and not (has_route(wide).any() and has_route(narrow).any()):
            continue
        if wide.shape[1] > narrow.shape[1]:
            wide = wide[:, written_layers(wide)]
        if wide.shape != narrow.shape:
            raise MoeExtError(
                f"Sequence {number} has {pair[0]!r} on one side and {pair[1]!r} on the other. "
                "Pass routes of the same tokens and MoE layers."
            )
        both = has_route(wide) & has_route(narrow)
        equal += int(((np.sort(wide) == np.sort(narrow)).all(axis=-1) & both).sum())
        total += int(both.sum())
    return equal / total if total else float("nan")
