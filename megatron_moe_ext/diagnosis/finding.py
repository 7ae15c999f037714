"""A fault that a check has found, and the error that ends a step for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, get_args

from megatron_moe_ext.errors import MoeExtError

# What `ignored_causes` may hold: the causes that statistics find.
Cause = Literal[
    "token_shift",
    "layer_shift",
    "physical_ids",
    "frozen_rows",
    "stale_block",
    "stale_prefix",
    "weights",
    "one_layer",
    "wrong_sample",
    "unknown",
    "missing",
    "temperature",
    "logprob_shift",
    "not_logprobs",
    "truncation",
]
CAUSES: tuple[str, ...] = (*get_args(Cause), "wrong_tokens")
OF_LOGPROBS = ("temperature", "logprob_shift", "not_logprobs", "truncation")
_NAMED = 5
S = TypeVar("S", int, str)  # the checks know samples by number, and people by name


@dataclass(frozen=True, kw_only=True)
class Finding(Mapping[str, Any], Generic[S]):
    """A fault that a step's checks found.

    It is frozen. `dict(finding)` is ready for JSON, and `str(finding)` is what the plugin prints.

    Attributes:
        cause: What is wrong, as one of a fixed set of names such as `token_shift`.
        samples: The names of the samples that show it.
        layer: The first bad layer as the engine numbers it, or None.
        evidence: What was measured.
        remedy: What to do about it.
        stops: Whether it ends the step.
    """

    cause: str
    samples: list[S] = field(default_factory=list)
    layer: int | None = None
    evidence: str
    remedy: str
    stops: bool = False

    def _named(self, names: Mapping[S, str]) -> "Finding[str]":
        return Finding(**{**self, "samples": [names[number] for number in self.samples]})

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __str__(self) -> str:
        names = [str(name)[-80:] for name in self.samples[:_NAMED]]
        more = len(self.samples) - _NAMED
        seen = f"Seen in {', '.join(names)}{f' and {more} more' * (more > 0)}." * bool(names)
        layer = "" if self.layer is None else f"The first bad layer is {self.layer}."
        parts = f"Cause: {self.cause}.", layer, seen, self.evidence, self.remedy
        return " ".join(filter(None, parts))


class FindingError(MoeExtError):
    """A step's checks proved a mismatch. Every rank raises this, before any weight changes.

    Attributes:
        findings: All of the step's findings, those that stopped it first.
    """

    def __init__(self, message: str, findings: Sequence[Finding[str]] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)
