"""Writing expert counts as a folder that TensorRT-LLM's tools read.

Shapes: L = MoE layers, E = experts.
"""

import re
import uuid
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from megatron_moe_ext.errors import MoeExtError, MoeExtWarning
from megatron_moe_ext.files import PathLike, local_path, require_writable, write_document
from megatron_moe_ext.loads import model_load
from megatron_moe_ext.stats.growing_file import GrowingFile
from megatron_moe_ext.stats.log import hold_back
from megatron_moe_ext.stats.rank_reader import (
    FORMAT_VERSION,
    META,
    OWN_KEY,
    STEPS,
    earlier_folders,
    launch_folders,
    read_rank_files,
)

LOGICAL_COUNT = "logical_count.json"

# META goes first: without it no loader mistakes the files that are left for a whole run.
_RUN_FILES = (
    META,
    STEPS,
    LOGICAL_COUNT,
    "rank*.safetensors",
    "cooccurrence_rank*.safetensors",
    "token_selected_experts_rank*.safetensors",
)


def parse_step_range(text: str) -> range:
    """Read "start-stop", which includes start and not stop."""
    found = re.fullmatch(r"\s*([0-9]{1,18})\s*-\s*([0-9]{1,18})\s*", str(text))
    if not found or int(found[1]) >= int(found[2]):
        raise MoeExtError(
            f"{text!r} is not a range. Write start-stop with start below stop: 100-200 means "
            "100 to 199."
        )
    return range(int(found[1]), int(found[2]))


class StatisticsWriter:
    """Keeps a folder that is complete after every `write`, so that a crash loses no step.

    TensorRT-LLM needs consecutive iterations, so they count up from the first step written,
    whatever the later steps are. Line i of STEPS has the true number of the i-th.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        layers: Sequence[int],
        num_model_layers: int,
        num_experts: int,
        topk: int,
        ep_size: int,
    ) -> None:
        self._layers, self._num_model_layers = tuple(layers), num_model_layers
        self._num_experts, self._topk, self._ep_size = num_experts, topk, ep_size
        self._folder = local_path(path).absolute()
        require_writable(self._folder)
        self._files: list[GrowingFile] = []
        self._unpublished: list[GrowingFile] = []
        self._backlog: deque[tuple[int, np.ndarray]] = deque()
        self._run = ""
        self._has_meta = False
        self._iteration = self._steps_size = 0
        self._total = np.zeros((len(self._layers), num_experts), np.int64)

    def write(self, step: int, counts: np.ndarray) -> None:
        """Add `counts` `[ranks, L, E]` of each rank's tokens. What a disk refuses comes later."""
        if self._taken_over():
            raise MoeExtError(
                f"Another job has started writing to the statistics folder {self._folder}, and "
                "has moved this job's files to a subfolder. Give each job its own statistics_path."
            )
        self._backlog.append((step, counts))
        try:
            self._flush()
        except (OSError, MoeExtError) as error:
            hold_back(self._backlog, counts.nbytes, f"The statistics folder {self._folder}", error)

    def close(self) -> None:
        """Remove the hidden copies. The folder is readable with or without this call."""
        with suppress(OSError, MoeExtError):
            if not self._taken_over():
                self._flush()
                for file in self._files:
                    file.remove_spare()

    def _flush(self) -> None:
        self._publish()
        while self._backlog:
            self._stage(*self._backlog[0])
            self._backlog.popleft()
            self._publish()
        if self._has_meta:
            load = model_load(self._total, self._layers, self._num_model_layers)
            write_document(self._folder / LOGICAL_COUNT, {"logical_count": load})

    def _stage(self, step: int, counts: np.ndarray) -> None:
        """Do all that needs disk space. If it fails, the visible files are as they were."""
        if self._has_meta and not self._files[0].has_room(self._names(), self._num_experts):
            text = f"{self._folder} holds all the steps that safetensors allows."
            warnings.warn(f"{text} They move to a subfolder.", MoeExtWarning, stacklevel=2)
            self._has_meta = False
        if not self._has_meta:
            self._start(step)
        names = self._names()
        for file, rows in zip(self._files, counts, strict=True):
            file.stage(names, rows)
        with open(self._folder / STEPS, "ab") as steps:
            steps.truncate(self._steps_size)
            size = steps.write(b"%d\n" % step)
        self._steps_size += size
        self._iteration += 1
        self._total += counts.sum(0)
        self._unpublished = list(self._files)

    def _publish(self) -> None:
        """Show the staged step, or finish showing it after a failure."""
        while self._unpublished:
            self._unpublished[-1].publish()
            self._unpublished.pop()
        if self._steps_size and not self._has_meta:
            own = {
                "version": FORMAT_VERSION,
                "run": self._run,
                "ep_size": self._ep_size,
                "num_model_layers": self._num_model_layers,
            }
            meta = {"num_experts": self._num_experts, "num_experts_per_token": self._topk}
            write_document(self._folder / META, {**meta, OWN_KEY: own})
            self._has_meta = True

    def _start(self, step: int) -> None:
        self._has_meta, self._steps_size, self._iteration = False, 0, step
        self._folder.mkdir(parents=True, exist_ok=True)
        _set_earlier_run_aside(self._folder)
        self._total = self._total_before(step)
        self._run = uuid.uuid4().hex
        self._files = [
            GrowingFile(self._folder / f"rank{rank}.safetensors", {"run": self._run})
            for rank in range(self._ep_size)
        ]

    def _total_before(self, step: int) -> np.ndarray:
        """The counts `[L, E]` of the launches that this one resumes."""
        # They may have no such step. If it is anything else, the readers will say what.
        with suppress(MoeExtError):
            if step and launch_folders(self._folder):
                found = read_rank_files(self._folder, range(step))
                model = found.layers, found.num_model_layers, found.counts.shape[2]
                if model == (self._layers, self._num_model_layers, self._num_experts):
                    return found.counts.sum(0)
        return np.zeros_like(self._total)

    def _taken_over(self) -> bool:
        """Whether another writer has started here since. If the folder was emptied, start anew."""
        if not self._has_meta:
            return False
        try:
            return self._run.encode() not in (self._folder / META).read_bytes()
        except FileNotFoundError:
            self._has_meta, self._steps_size, self._unpublished = False, 0, []
        except OSError:  # The write will fail too, and say so.
            pass
        return False

    def _names(self) -> list[str]:
        return [f"{self._iteration}_{layer}" for layer in self._layers]


def _set_earlier_run_aside(folder: Path) -> None:
    """Move it into `earlier-N`. The next call finishes a move that was cut short."""
    for spare in folder.glob(".rank*.safetensors.*"):
        spare.unlink(missing_ok=True)
    moving = folder / "earlier-unfinished"
    for path in [path for pattern in _RUN_FILES for path in folder.glob(pattern)]:
        moving.mkdir(exist_ok=True)
        path.rename(moving / path.name)
    if moving.exists():
        moving.rename(folder / f"earlier-{max(earlier_folders(folder), default=0) + 1}")
