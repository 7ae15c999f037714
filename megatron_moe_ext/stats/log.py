"""The run log: every step's counts, metrics and findings, in files that only grow.

A file is one line of JSON, then records of one size whose step numbers never fall. So a range of
steps is found by bisection, with no index. Each file has one writer and each record a checksum, so
nothing needs a lock, which network file systems do not all provide.

Shapes: L = MoE layers, E = experts.
"""

import json
import math
import os
import re
import uuid
import warnings
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from megatron_moe_ext.diagnosis.finding import Finding
from megatron_moe_ext.errors import MoeExtWarning

LOG_VERSION = 2
FORMAT, SUFFIX = "megatron-moe-ext log", ".moelog"
ALARM = "alarm"  # A metric of the log alone: 1 with a finding, else 0, or NaN if not judged.
BALANCING = "balancing"  # Another: 1 if the step planned replicas, whether or not it made any.
UNWRITTEN = ".unwritten"  # Ends the name of an empty file that stands for a step still owed.
BACKLOG_BYTES = 2**28  # How much a writer holds back while the disk fails.
_MOST_SAMPLES, _NAME_LENGTH = 20, 120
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
            ("findings", f"S{header['findings_bytes']}"),
            ("crc32", "<u4"),
        ]
    )


def log_files(folder: Path) -> list[Path]:
    """In the order in which they were begun."""
    return sorted(folder.glob(f"[!.]*{SUFFIX}*"))


def hold_back(backlog: deque, step_bytes: int, target: str, error: Exception) -> None:
    """After a failed write, bound the steps that wait in memory, and warn."""
    if len(backlog) * step_bytes > BACKLOG_BYTES:
        backlog.popleft()
    # The same text every time, so that Python shows it once and not at every step.
    warnings.warn(
        f"{target} cannot be written ({getattr(error, 'strerror', error)}). Training goes on, and "
        "the steps are written once there is space.",
        MoeExtWarning,
        stacklevel=3,
    )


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
        pp_size: int = 1,
        replica_memory_mb: int | None = None,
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
            "pp_size": pp_size,
            "replica_memory_mb": replica_memory_mb,
            "count_bytes": 4,
            "findings_bytes": 0,
            "metrics": [],
        }
        self._backlog: deque[tuple[int, dict[str, Any], bytes]] = deque()
        self._path: Path | None = None
        self._file_header = self._header
        self._size = self._step = 0

    def write(
        self,
        step: int,
        counts: np.ndarray,
        metrics: Mapping[str, float],
        layer_agreement: np.ndarray,
        layer_missing: np.ndarray,
        findings: Sequence[Finding] = (),
        judged: bool = True,
    ) -> None:
        """Add `counts` `[L, E]` and two shares `[L]`. What a disk refuses is written later."""
        metrics = {**metrics, ALARM: 1 if findings else 0 if judged else math.nan}
        text = json.dumps(list(map(_shortened, findings))).encode() if findings else b""
        header = {**self._header, "metrics": list(metrics)}
        if counts.max() >= 2**31:
            header["count_bytes"] = 8
        if len(text) > header["findings_bytes"]:  # With room to spare, so that files stay few.
            header["findings_bytes"] = 2 ** len(text).bit_length()
        if step < self._step:  # The trainer went back to a checkpoint without a restart.
            header["launch"] = uuid.uuid4().hex
        self._header, self._step = header, step
        values = step, list(metrics.values()), layer_agreement, layer_missing, counts, text, 0
        body = np.array(values, record_type(header)).tobytes()[:-4]
        self._backlog.append((step, header, body + zlib.crc32(body).to_bytes(4, "little")))
        try:
            while self._backlog:
                self._append(*self._backlog[0][1:])
                (self._folder / f"{self._backlog.popleft()[0]}{UNWRITTEN}").unlink(missing_ok=True)
        except OSError as error:
            with suppress(OSError):  # An empty file needs no block, so a full disk takes it.
                (self._folder / f"{step}{UNWRITTEN}").touch()
            hold_back(self._backlog, len(body), f"The run log {self._folder}", error)

    def _append(self, header: dict[str, Any], record: bytes) -> None:
        if header != self._file_header:
            self._file_header, self._path = header, None
        if self._path is None or not self._path.exists() or self._path.stat().st_size < self._size:
            self._folder.mkdir(parents=True, exist_ok=True)
            names = (FILE_NAME.fullmatch(path.name) for path in log_files(self._folder))
            number = max((int(name[1]) for name in names if name), default=0) + 1
            self._path = self._folder / f"{number:06}-{uuid.uuid4().hex[:8]}{SUFFIX}"
            self._size = 0
            self._path.touch()
        if not self._size:
            record = json.dumps(header).encode() + b"\n" + record
        with open(self._path, "r+b") as file:
            file.seek(self._size)  # over whatever a failed write left
            file.write(record)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(record)


def _shortened(finding: Finding) -> dict[str, Any]:
    """A finding may name thousands of samples in every step."""
    names, evidence = finding.samples, finding.evidence
    if len(names) > _MOST_SAMPLES:
        evidence += f" The log names {_MOST_SAMPLES} of its {len(names):,} samples."
    kept = [name[-_NAME_LENGTH:] for name in names[:_MOST_SAMPLES]]
    return {**finding, "samples": kept, "evidence": evidence}
