"""Reading a folder of rank files, which is ours or TensorRT-LLM's."""

import math
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from megatron_moe_ext.checks import load_array, whole_number
from megatron_moe_ext.errors import MoeExtError, MoeExtWarning, naming
from megatron_moe_ext.files import open_text, read_document
from megatron_moe_ext.stats.statistics import Statistics, no_step_in

FORMAT_VERSION = 1
META, STEPS = "meta_info.json", "steps.txt"
OWN_KEY = "megatron_moe_ext"  # Holds what META has beyond TensorRT-LLM's keys.


class _Launch:
    """The files of one launch. Its steps from `limit` on were abandoned by a later one."""

    def __init__(self, folder: Path, limit: float) -> None:
        self._folder, self._limit = folder, limit
        meta = read_document(folder / META)
        with naming(folder / META):
            self._experts = whole_number("num_experts", meta.get("num_experts"))
            self._own = _own_part(meta)
            topk = meta.get("num_experts_per_token")
            self._job = {"topk": whole_number("num_experts_per_token", topk)} if topk else {}
        self.model = self._experts, self._own.get("num_model_layers")
        # The writer adds a step to the list first, so the list may be ahead of the files.
        self.steps = _true_steps(folder / STEPS) if self._own else []

    def read(self, wanted: range) -> Statistics:
        """It may have no rows."""
        folder, own, files = self._folder, self._own, self._files()
        # Our iterations count up from the first step.
        step_of = dict(enumerate(self.steps, self.steps[0] if self.steps else 0))
        totals: dict[tuple[int, int], Any] = {}
        last = []

        def is_wanted(iteration: int) -> bool:
            step = step_of.get(iteration) if own else iteration
            return step is not None and step < self._limit and step in wanted

        for path in files:
            with naming(path):
                last.append(self._add_rank(path, totals, is_wanted))
        iterations = sorted({iteration for iteration, _ in totals})
        layers = sorted({layer for _, layer in totals})
        if own and min(last) < max(last):
            iterations = [iteration for iteration in iterations if iteration <= min(last)]
            warnings.warn(
                f"{folder}: some ranks lack the newest step, so it is left out. The run stopped "
                "while writing it, or is still running.",
                MoeExtWarning,
                stacklevel=4,
            )
        if not iterations:
            raise MoeExtError(f"{folder}: the rank files hold no steps. Record a longer run.")
        if own and len(_true_steps(folder / STEPS)) < len(iterations):
            raise MoeExtError(
                f"{folder / STEPS}: needs {len(iterations)} step numbers, one per line. Copy it "
                "again."
            )
        if own and layers[-1] >= own["num_model_layers"]:
            raise MoeExtError(f"{folder}: {META} has too few layers for the counts. Copy it again.")
        self.steps = self.steps[: len(iterations)] or iterations
        iterations = list(filter(is_wanted, iterations))
        try:
            counts = np.array(
                [[totals[n, layer] for layer in layers] for n in iterations], np.int64
            )
        except KeyError as error:
            raise MoeExtError(
                f"{folder}: no file has the (iteration, layer) {error}. Copy every rank's file."
            ) from None
        steps = tuple(step_of.get(iteration, iteration) for iteration in iterations)
        return Statistics(counts, steps, tuple(layers), self.model[1], len(files), job=self._job)

    def _files(self) -> list[Path]:
        files = sorted(self._folder.glob("rank*.safetensors"))
        count = self._own.get("ep_size", len(files) or 1)
        names = {f"rank{rank}.safetensors" for rank in range(min(count, len(files) + 1))}
        if {file.name for file in files} != names:
            raise MoeExtError(
                f"{self._folder}: there must be rank0 to rank{count - 1}, but the folder has other "
                "rank files or lacks some. Copy it whole, and keep runs apart."
            )
        return files

    def _add_rank(
        self, path: Path, totals: dict[tuple[int, int], Any], is_wanted: Callable[[int], bool]
    ) -> int:
        """Add a file's counts to `totals`, or 0 where not wanted. Returns its last iteration."""
        last = -1
        try:
            with safe_open(path, framework="numpy") as file:
                if self._own and (file.metadata() or {}).get("run") != self._own.get("run"):
                    raise MoeExtError(
                        f"from another run than {META}. Keep each run in its own folder."
                    )
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    key = re.fullmatch(r"([0-9]+)_([0-9]+)", name)
                    place = (int(key[1]), int(key[2])) if key else (-1, -1)
                    last = max(last, place[0])
                    totals.setdefault(place, 0)
                    if key and not is_wanted(place[0]):
                        continue
                    row = file.get_tensor(name)
                    if not key or row.shape != (self._experts,) or row.dtype.kind not in "iu":
                        raise MoeExtError(
                            f"{name!r} is {row.dtype} {list(row.shape)}. Each tensor must be named "
                            f"<iteration>_<layer> and hold {self._experts} integers."
                        )
                    totals[place] += row.astype(np.int64)
        except (SafetensorError, OSError, TypeError) as error:
            raise MoeExtError(f"cannot be read as safetensors ({error}). Copy it again.") from None
        return last


def earlier_folders(folder: Path) -> dict[int, Path]:
    """Each `earlier-N` under its number, newest first."""
    found = {path.name.removeprefix("earlier-"): path for path in folder.glob("earlier-*")}
    return {int(n): found[n] for n in sorted(filter(str.isdecimal, found), key=int, reverse=True)}


def launch_folders(folder: Path) -> list[Path]:
    """Those that hold a launch's files, newest first."""
    return [path for path in [folder, *earlier_folders(folder).values()] if (path / META).exists()]


def read_rank_files(folder: Path, wanted: range) -> Statistics:
    """As in the run log, a launch abandons what earlier ones wrote from its own first step on."""
    launches: list[_Launch] = []
    limit = math.inf
    for path in launch_folders(folder):
        launch = _Launch(path, limit)
        if launches and launch.model != launches[0].model:
            break
        if min(launch.steps, default=0) < limit:
            launches.insert(0, launch)
        limit = min(limit, launch.steps[0] if launch.steps else 0)
        if limit == 0:
            break
    parts = [part for launch in launches if (part := launch.read(wanted)).steps]
    if not parts:
        raise no_step_in(folder, wanted, min(launches[0].steps), max(launches[-1].steps))
    parts = [part for part in parts if part.layers == parts[-1].layers]
    with naming(folder):
        counts = load_array("The counts", np.concatenate([part.counts for part in parts]))
    return replace(parts[-1], counts=counts, steps=sum((part.steps for part in parts), ()))


def _own_part(meta: dict[str, Any]) -> dict[str, Any]:
    """Our additions to META. Empty for a folder that TensorRT-LLM wrote."""
    if OWN_KEY not in meta:
        return {}
    own = meta[OWN_KEY]
    version = own.get("version") if isinstance(own, dict) else None
    if version != FORMAT_VERSION:
        raise MoeExtError(
            f"the format version is {version!r}, and this release reads {FORMAT_VERSION}. "
            "Upgrade megatron-moe-ext."
        )
    for key in "ep_size", "num_model_layers":
        whole_number(key, own.get(key))
    return dict(own)


def _true_steps(path: Path) -> list[int]:
    with open_text(path) as text:
        return list(map(int, takewhile(str.isdecimal, text.read().split())))
