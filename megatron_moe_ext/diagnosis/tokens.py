"""The finding for a forward whose `input_ids` are not the tokens of its samples."""

from collections.abc import Iterable
from typing import NamedTuple

from megatron_moe_ext.diagnosis.finding import Finding


class WrongToken(NamedTuple):
    sample: str
    position: int
    expected: int
    fed: int


def wrong_tokens(found: Iterable[WrongToken]) -> Finding[str]:
    """`found` may name a sample once for each rank that holds a share of it."""
    firsts: dict[str, WrongToken] = {}
    for token in found:
        firsts[token.sample] = min(token, firsts.get(token.sample, token))
    evidence = [
        f"At position {token.position} of {token.sample[-80:]}, the model got token {token.fed} "
        f"where the routes are for token {token.expected}."
        for token in list(firsts.values())[:2]
    ]
    return Finding(
        cause="wrong_tokens",
        samples=list(firsts),
        evidence=" ".join(evidence),
        remedy="Pass samples and micro-batches in the order in which the model gets them, with the "
        "token ids that it gets. Pass token_index for a layout that the batch does not show, such "
        "as padding on both sides, left padding in only some batches, or another CP split.",
        stops=True,
    )
