"""The run log: every step's counts and metrics, in files that only grow.

A file is one line of JSON, then records of one size whose step numbers never fall. So a range of
steps is found by bisection, with no index. Each file has one writer and each record a checksum, so
nothing needs a lock, which network file systems do not all provide.

Shapes: L = MoE layers, E = experts.
"""

import json
import os
import re
import uuid
import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megatron_moe_ext.errors import MoeExtWarning

LOG_VERSION = 1
FORMAT, SUFFIX = "megatron-moe-ext log", ".moelog"
ALARM = "alarm"  # A metric of the log alone: 1 if one was raised, and NaN if they were off.
FILE_NAME = re.compile(r"([0-9]{6})-[0-9a-f]{8}\.moelog")


def record_type(header: Mapping[str, Any]) -> np.dtype:
    layers = len(header["layers"])
    return np.dtype(
        [
            ("step", "<i8"),
            ("metrics", "<f8", (len(header["metrics"]),)),
            ("layer_agreement", "<f4", (layers,)),
            ("layer_missing", "<f4", (layers,)),
            ("counts", f"<i{header['count_bytes']}", (layers, header["num_experts"])),
            ("crc32", "<u4"),
        ]
    )


def log_files(folder: Path) -> list[Path]:
    """In the order in which they were begun."""
    return sorted(folder.glob(f"[!.]*{SUFFIX}*"))


class LogWriter:
    """Appends to a file of its own in `folder`, and never touches those of earlier launches."""

    def __init__(
        self,
        folder: Path,
        *,
        layers: Sequence[int],
        num_model_layers: int,
        num_experts: int,
        topk: int,
        ep_size: int,
    ) -> None:
        self._folder = folder.absolute()
        self._header: dict[str, Any] = {
            "format": FORMAT,
            "version": LOG_VERSION,
            "launch": uuid.uuid4().hex,
            "layers": list(layers),
            "num_model_layers": num_model_layers,
            "num_experts": num_experts,
            "topk": topk,
            "ep_size": ep_size,
            "count_bytes": 4,
            "metrics": [],
        }
        self._path: Path | None = None
        self._size = self._step = 0

    def write(
        self,
        step: int,
        counts: np.ndarray,
        metrics: Mapping[str, float],
        layer_agreement: np.ndarray,
        layer_missing: np.ndarray,
    ) -> None:
        """Add `counts` `[L, E]` and two shares `[L]`. A failing disk only warns."""
        header = {**self._header, "metrics": list(metrics)}
        if counts.max() >= 2**31:
            header["count_bytes"] = 8
        if step < self._step:  # The trainer went back to a checkpoint without a restart.
            header["launch"] = uuid.uuid4().hex
        if header != self._header:
            self._header, self._path = header, None
        self._step = step
        values = step, list(metrics.values()), layer_agreement, layer_missing, counts, 0
        body = np.array(values, record_type(header)).tobytes()[:-4]
        try:
            self._append(body + zlib.crc32(body).to_bytes(4, "little"))
        except OSError as error:
            # The same text every time, so that Python shows it once and not at every step.
            warnings.warn(
                f"The run log {self._folder} cannot be written ({error.strerror}). Training goes "
                "on; steps may be missing there.",
                MoeExtWarning,
                stacklevel=2,
            )

    def _append(self, record: bytes) -> None:
        if self._path is None or not self._path.exists() or self._path.stat().st_size < self._size:
            self._folder.mkdir(parents=True, exist_ok=True)
            names = (FILE_NAME.fullmatch(path.name) for path in log_files(self._folder))
            number = max((int(name[1]) for name in names if name), default=0) + 1
            self._path = self._folder / f"{number:06}-{uuid.uuid4().hex[:8]}{SUFFIX}"
            self._size = 0
            self._path.touch()
        if not self._size:
            record = json.dumps(self._header).encode() + b"\n" + record
        with open(self._path, "r+b") as file:
            file.seek(self._size)  # over whatever a failed write left
            file.write(record)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(record)
