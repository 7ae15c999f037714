"""What a run recorded, whichever kind of file it came from.

Shapes: T = steps, L = MoE layers, E = experts.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.errors import MoeExtError
from megatron_moe_ext.files import PathLike
from megatron_moe_ext.stats.files import write_logical_count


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

    @property
    def row_layers(self) -> tuple[int, ...]:
        return self.layers or tuple(range(self.counts.shape[1]))

    def save_logical_count(self, path: PathLike) -> None:
        """Write the sum over steps as a .json or .pt file for `--init-expert-location`."""
        if Path(path).suffix not in (".json", ".pt"):
            raise MoeExtError(f"{path}: SGLang opens only .json and .pt files. Change the name.")
        if self.num_model_layers is None:
            raise MoeExtError(
                "SGLang needs a row for every layer, and these statistics do not record how many "
                "there are. Give num_model_layers, or --model-layers to the command."
            )
        write_logical_count(Path(path), self.counts.sum(0), self.row_layers, self.num_model_layers)


def step_findings(statistics: Statistics) -> list[tuple[int, Finding]]:
    """Every finding, with the number of its step."""
    rows = zip(statistics.steps, statistics.findings or (), strict=False)
    return [(step, found) for step, row in rows for found in row]


def no_step_in(path: Path, steps: range | None, first: float, last: float) -> MoeExtError:
    assert steps is not None
    return MoeExtError(
        f"{path}: no step is in {steps.start}-{steps.stop}. Choose from steps {first} to {last}."
    )
