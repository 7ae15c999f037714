"""Reading the run log, which may be torn by a kill or still growing."""

import json
import math
import warnings
import zlib
from bisect import bisect_left
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from megatron_moe_ext.checks import MAX_LAYERS, MAX_SLOTS, brief, layer_numbers, whole_number
from megatron_moe_ext.diagnosis.finding import CAUSES, Finding
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning, naming
from megatron_moe_ext.stats.log import (
    ALARM,
    FILE_NAME,
    FORMAT,
    LOG_VERSION,
    UNWRITTEN,
    log_files,
    record_type,
)
from megatron_moe_ext.stats.statistics import Statistics, no_step_in

_OPENING = json.dumps({"format": FORMAT})[:-1].encode()
_MAX_HEADER = 2**20
_MODEL_KEYS = ("layers", "num_model_layers", "num_experts")
_JOB_KEYS = ("topk", "pp_size", "replica_memory_mb")


class _File:
    """One file of a log. Its first `count` records are there, and have not been abandoned."""

    def __init__(self, path: Path) -> None:
        self.path, self.count = path, 0
        with open(path, "rb") as file:
            line = file.readline(_MAX_HEADER)
        begun = line.rstrip(b"\0")  # After a power cut, or on NFS, what is to come reads as zeros.
        if not line.endswith(b"\n") and _OPENING.startswith(begun[: len(_OPENING)]):
            return
        with naming(path):
            self.header = _header(line)
        self._start, self._type = len(line), record_type(self.header)
        self.count = (path.stat().st_size - len(line)) // self._type.itemsize
        if self.count and self.record(self.count - 1) is None:
            self.count -= 1  # torn, or still being written

    def record(self, index: int) -> np.void | None:
        """None if it is damaged."""
        size = self._type.itemsize
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self._start + index * size)
            data = file.read(size)
        whole = len(data) == size and zlib.crc32(data[:-4]) == int.from_bytes(data[-4:], "little")
        return np.frombuffer(data, self._type)[0] if whole else None

    def step(self, index: int) -> float:
        """That of the first sound record from `index` on, or infinity."""
        records = map(self.record, range(index, self.count))
        return next((int(record["step"]) for record in records if record is not None), math.inf)

    def before(self, step: float) -> int:
        """How many records come before this step."""
        return bisect_left(range(self.count), step, key=self.step)

    def within(self, steps: range) -> list[int]:
        """The records of these steps."""
        span = range(self.before(steps.start), self.before(steps.stop))
        return [index for index in span if steps.step == 1 or self.step(index) in steps]


def _header(line: bytes) -> dict[str, Any]:
    try:
        header = json.loads(line) if line.startswith(_OPENING) else None
    except ValueError:
        header = None
    if header is None or line.endswith(b"\r\n"):
        raise MoeExtError(
            "does not start as a run log does. Copy it again, uncompressed and not as text."
        )
    if header.get("version") not in range(1, LOG_VERSION + 1):
        raise MoeExtError(
            f"the format version is {brief(header.get('version'))}, and this release reads "
            f"up to {LOG_VERSION}. Upgrade megatron-moe-ext."
        )
    if header["version"] == 1:
        header["findings_bytes"] = 0
    try:
        count = whole_number("num_model_layers", header["num_model_layers"], most=MAX_LAYERS)
        layer_numbers(header["layers"], count)
        whole_number("num_experts", header["num_experts"], most=MAX_SLOTS)
        whole_number("ep_size", header["ep_size"])
        whole_number("findings_bytes", header["findings_bytes"], 0, most=2**30)
        header["job"] = {k: whole_number(k, header[k]) for k in _JOB_KEYS if header.get(k)}
        texts = all(isinstance(text, str) for text in [header["launch"], *header["metrics"]])
        sound = texts and repr(header["count_bytes"]) in ("4", "8")
    except (KeyError, TypeError, MoeExtError):
        sound = False
    if not sound:
        raise MoeExtError("its first line is damaged. Copy it again, or move it away.")
    return dict(header)


def read_log(path: Path, steps: range) -> Statistics:
    """The `steps` of a log's folder or of one of its files."""
    for part in log_files(path):
        if not FILE_NAME.fullmatch(part.name):
            raise MoeExtError(
                f"{part}: the name is not one that a run gave, so its place in the log is unknown. "
                "Give it its own name back, uncompressed, or move it away."
            )
    try:
        files = _surviving(list(map(_File, log_files(path) or [path])))
        if not files:
            raise MoeExtError(f"{path}: the log holds no step yet. Let the run finish one.")
        places = [(file, index) for file in files for index in file.within(steps)]
        first, last = int(files[0].step(0)), int(files[-1].step(files[-1].count - 1))
        if not places:
            raise no_step_in(path, steps, first, last)
        found = _read(path, places)
        marks = [mark.stem for mark in path.glob(f"*{UNWRITTEN}")]
        owed = {int(mark) for mark in marks if mark.isdecimal()}
        low, high = min([first, *owed]), max([last, *owed])
        span = steps[bisect_left(steps, low) : bisect_left(steps, high + 1)]
        return replace(found, absent_steps=_absent(set(found.steps) - owed, span))
    except OSError as error:
        raise MoeExtError(f"{error.filename or path}: cannot be read ({error.strerror}).") from None


def _absent(present: set[int], span: range) -> tuple[range, ...]:
    """The runs of steps that are in `span` and not `present`."""
    places = [-1, *sorted(map(span.index, present)), len(span)]
    return tuple(span[a + 1 : b] for a, b in pairwise(places) if b > a + 1)


def _surviving(files: list[_File]) -> list[_File]:
    """A launch abandons what earlier ones logged from its own first step on."""
    files, abandoned = [file for file in files if file.count], []
    launch, first, limit = None, math.inf, math.inf
    for file in reversed(files):
        if file.header["launch"] != launch:
            launch, limit = file.header["launch"], first
        first = min(first, file.step(0))
        kept = file.before(limit)
        if (lost := file.step(kept)) < math.inf:
            abandoned.append(f"{file.path.name} from step {lost} on")
        elif kept < file.count:
            _warn_damaged(file.path, file.count - kept)
        file.count = kept
    if abandoned:
        more = f" and {len(abandoned) - 3} more" if len(abandoned) > 3 else ""
        warnings.warn(
            f"{files[0].path.parent}: the run went back to an earlier step, so these are left "
            f"out: {', '.join(abandoned[:3])}{more}. To read them, give that file alone.",
            MoeExtWarning,
            stacklevel=4,
        )
    return [file for file in files if file.count]


def _read(path: Path, places: list[tuple[_File, int]]) -> Statistics:
    files, last = list(dict.fromkeys(file for file, _ in places)), places[-1][0]
    for file in files:
        if any(file.header[key] != last.header[key] for key in _MODEL_KEYS):
            raise MoeExtError(
                f"{path}: {file.path.name} and {last.path.name} are from different models. Give "
                "one file, or keep each run in its own folder."
            )
    layers, model_layers, experts = (last.header[key] for key in _MODEL_KEYS)
    size = (len(places), len(layers), experts)
    if 8 * math.prod(size) > psutil.virtual_memory().available:
        raise MoeExtError(
            f"{path}: the counts of {len(places):,} steps take {8 * math.prod(size) / 1e9:.1f} GB, "
            "and less memory is free. Read a range, with --steps or steps=."
        )
    counts, shares = np.empty(size, np.int64), np.empty((2, *size[:2]), np.float32)
    names = dict.fromkeys(name for file in files for name in file.header["metrics"])
    metrics = {name: np.full(len(places), np.nan) for name in names}
    steps: list[int] = []
    findings = []
    for file, index in places:
        if (record := file.record(index)) is not None:
            row = len(steps)
            steps.append(int(record["step"]))
            counts[row] = record["counts"]
            shares[:, row] = record["layer_agreement"], record["layer_missing"]
            for name, value in zip(file.header["metrics"], record["metrics"], strict=True):
                metrics[name][row] = value
            findings.append(_findings(file.header, record))
    if len(steps) < len(places):
        _warn_damaged(path, len(places) - len(steps))
    kept = slice(len(steps))
    metrics = {name: values[kept] for name, values in metrics.items()}
    for cause in CAUSES:
        seen = [any(found.cause == cause for found in row) for row in findings]
        metrics[f"{ALARM}/{cause}"] = np.array(seen, float)
    return Statistics(
        counts[kept],
        tuple(steps),
        tuple(layers),
        model_layers,
        last.header["ep_size"],
        metrics,
        layer_agreement=shares[0, kept],
        layer_missing=shares[1, kept],
        findings=tuple(findings),
        damaged_records=len(places) - len(steps),
        job=last.header["job"],
    )


def _findings(header: dict[str, Any], record: np.void) -> tuple[Finding, ...]:
    if header["version"] > 1:
        return tuple(Finding(**found) for found in json.loads(record["findings"] or "[]"))
    values = zip(header["metrics"], record["metrics"], strict=True)
    raised = [name for name, value in values if name.startswith(ALARM) and value > 0]
    causes = [name.partition("/")[2] for name in raised if name != ALARM]
    causes = causes or ["unknown"] * len(raised)
    return tuple(Finding(cause=cause, evidence="", remedy="") for cause in causes)


def _warn_damaged(path: Path, count: int) -> None:
    warnings.warn(
        f"{path}: left out {count} damaged record{'s' * (count > 1)}. If it is a copy, copy it "
        "again.",
        MoeExtWarning,
        stacklevel=5,
    )
