"""What a run recorded, whichever kind of file it came from."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megatron_moe_ext.diagnosis.finding import OF_LOGPROBS, Finding
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.files import PathLike, local_path, write_document
from megatron_moe_ext.loads import model_load

# With these, the counts are still of experts that the engine or the router chose for the tokens.
_HARMLESS = {"weights", "stale_prefix", "stale_block", "missing", *OF_LOGPROBS}


@dataclass(frozen=True, eq=False)
class Statistics:
    """What a run recorded. What its source lacks is None, and what was not counted is NaN.

    Attributes:
        counts: Each expert's tokens `[steps, MoE layers, experts]`, summed over ranks.
        steps: Each row's step number. Updates that share a number have a row each.
        layers: The model's number for each MoE layer. If None, `counts` has dense layers too.
        num_model_layers: The model's layer count, dense ones included.
        ep_size: The EP size of the last launch.
        metrics: From a run log, an array `[steps]` for each of the step's metrics. `alarm` is 1
            with a finding, 0 without, and NaN without if the checks were off. `alarm/<cause>` is 1
            where that cause was found, and `balancing` where the step planned replicas.
        layer_agreement: From a run log, the agreement `[steps, MoE layers]`.
        layer_missing: From a run log, the share of missing routes `[steps, MoE layers]`.
        findings: From a run log, the `Finding`s of each row.
        absent_steps: The ranges of steps that a run log lacks.
        damaged_records: How many of a run log's records failed their checksum.
        job: Those of `topk`, `pp_size` and `replica_memory_mb` that the source records.
    """

    counts: np.ndarray
    steps: tuple[int, ...]
    layers: tuple[int, ...] | None
    num_model_layers: int | None
    ep_size: int | None
    metrics: dict[str, np.ndarray] | None = None
    layer_agreement: np.ndarray | None = None
    layer_missing: np.ndarray | None = None
    findings: tuple[tuple[Finding, ...], ...] | None = None
    absent_steps: tuple[range, ...] = ()
    damaged_records: int = 0
    job: dict[str, int] = field(default_factory=dict)

    @property
    def row_layers(self) -> tuple[int, ...]:
        """The number of each layer in `counts`, even if `layers` is None."""
        return self.layers or tuple(range(self.counts.shape[1]))

    def save_logical_count(self, path: PathLike) -> None:
        """Write the sum of the counts as .json or .pt, for SGLang's `--init-expert-location`.

        Steps whose routes did not belong to them are left out, with a warning: those that a finding
        stopped, or with any cause but `weights`, `stale_prefix`, `stale_block` and `missing`.
        """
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
    """The rows of `counts` to plan from: those of the steps whose routes belong to them."""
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


def no_step_in(path: Path, steps: range, first: int, last: int) -> MoeExtError:
    return MoeExtError(
        f"{path}: no step is in {steps.start}-{steps.stop}. Choose from steps {first} to {last}."
    )
