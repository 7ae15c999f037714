"""What a run recorded, whichever kind of file it came from.

Shapes: T = steps, L = MoE layers, E = experts.
"""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.files import PathLike, local_path, write_document
from megatron_moe_ext.loads import model_load

# With these, the counts are still of experts that the engine or the router chose for the tokens.
_HARMLESS = {"weights", "stale_prefix", "stale_block", "missing"}


@dataclass(frozen=True, eq=False)
class Statistics:
    """`counts` `[T, L, E]`, summed over ranks, with the number of each step and layer.

    What the source does not record is None. Without `layers` there is a row for every model
    layer, because the source does not show which ones are dense. Only the run log has the fields
    from `metrics` on. Updates that share a step number have a row each.
    """

    counts: np.ndarray
    steps: tuple[int, ...]
    layers: tuple[int, ...] | None
    num_model_layers: int | None
    ep_size: int | None
    metrics: dict[str, np.ndarray] | None = None  # each [T]
    layer_agreement: np.ndarray | None = None  # [T, L], NaN where nothing was counted
    layer_missing: np.ndarray | None = None
    findings: tuple[tuple[Finding, ...], ...] | None = None  # [T]
    absent_steps: tuple[range, ...] = ()
    damaged_records: int = 0
    job: dict[str, int] = field(default_factory=dict)  # topk, pp_size, replica_memory_mb

    @property
    def row_layers(self) -> tuple[int, ...]:
        return self.layers or tuple(range(self.counts.shape[1]))

    def save_logical_count(self, path: PathLike) -> None:
        """Write the sum over sound steps as a .json or .pt file for `--init-expert-location`."""
        path = local_path(path)
        if path.suffix not in (".json", ".pt"):
            raise MoeExtError(f"{path}: SGLang opens only .json and .pt files. Change the name.")
        if self.num_model_layers is None:
            raise MoeExtError(
                "SGLang needs a row for every layer, and these statistics do not record how many "
                "there are. Give num_model_layers, or --model-layers to the command."
            )
        load = model_load(sound_counts(self).sum(0), self.row_layers, self.num_model_layers)
        write_document(path, {"logical_count": load})


def step_findings(statistics: Statistics) -> list[tuple[int, Finding]]:
    """Every finding, with the number of its step."""
    rows = zip(statistics.steps, statistics.findings or (), strict=False)
    return [(step, found) for step, row in rows for found in row]


def sound_counts(statistics: Statistics) -> np.ndarray:
    """The counts `[T', L, E]` to plan from: those of the steps whose routes belong to them."""
    spoilt = {
        row: found.cause
        for row, findings in enumerate(statistics.findings or ())
        for found in findings
        if found.stops or found.cause not in _HARMLESS
    }
    if not spoilt:
        return statistics.counts
    text = (
        f"The counts of {len(spoilt):,} of {len(statistics.steps):,} updates, first in step "
        f"{statistics.steps[min(spoilt)]}, are spoilt by {', '.join(sorted({*spoilt.values()}))}"
    )
    if len(spoilt) == len(statistics.steps):
        raise MoeExtError(f"{text}. Choose other steps, or remove the cause and record again.")
    warnings.warn(f"{text}, and are left out.", MoeExtWarning, stacklevel=3)
    return np.delete(statistics.counts, list(spoilt), 0)


def no_step_in(path: Path, steps: range | None, first: float, last: float) -> MoeExtError:
    assert steps is not None
    return MoeExtError(
        f"{path}: no step is in {steps.start}-{steps.stop}. Choose from steps {first} to {last}."
    )
