"""Reading expert counts: our log and folders, TensorRT-LLM's, and SGLang's `logical_count`."""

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
from megatron_moe_ext.files import PathLike, open_text, read_document
from megatron_moe_ext.stats.files import FORMAT_VERSION, META, OWN_KEY, STEPS
from megatron_moe_ext.stats.log import SUFFIX, log_files
from megatron_moe_ext.stats.log_reader import read_log
from megatron_moe_ext.stats.progress import with_progress
from megatron_moe_ext.stats.statistics import Statistics, no_step_in

_Key = tuple[int, int]  # iteration, layer


def read_statistics(
    path: PathLike, *, steps: range | None = None, num_model_layers: int | None = None
) -> Statistics:
    """Read a run log, a statistics folder or an SGLang file, or only the given `steps` of it.

    `num_model_layers` is for TensorRT-LLM's own folders, which do not record it.
    """
    path = Path(path)
    if path.name == META or path.match("rank*.safetensors"):
        raise MoeExtError(f"{path} is one file of a statistics folder. Give the folder.")
    if log_files(path) and (path / META).exists():
        raise MoeExtError(
            f"{path} holds both a run log and rank files, which may be from different runs. Move "
            f"*{SUFFIX} to a folder of their own."
        )
    if log_files(path) or (SUFFIX in path.suffixes and not path.is_dir()):
        found = read_log(path, steps)
    else:
        found = _read_folder(path, steps) if path.is_dir() else _read_sglang(path, steps)
    with naming(path):
        if num_model_layers is not None:
            least = found.row_layers[-1] + 1
            if found.num_model_layers not in (None, num_model_layers):
                raise MoeExtError(
                    f"the model has {found.num_model_layers} layers, not {num_model_layers}. "
                    "Leave the number out."
                )
            count = whole_number("num_model_layers", num_model_layers, least)
            found = replace(found, num_model_layers=count)
    return found


def _read_sglang(path: Path, wanted: range | None) -> Statistics:
    document = read_document(path)
    with naming(path):
        if "logical_count" not in document:
            raise MoeExtError(
                "there is no logical_count. Give a statistics folder, or a file that SGLang "
                "recorded with --expert-distribution-recorder-mode stat."
            )
        counts = load_array("logical_count", document["logical_count"])
        if counts.ndim not in (2, 3):
            raise MoeExtError(
                f"logical_count has the shape {list(counts.shape)}. Give [layers, experts] or "
                "[steps, layers, experts]."
            )
    counts = counts.reshape(-1, *counts.shape[-2:])
    # The recorder leaves zeros in its buffer's unused steps, and in dense layers.
    steps = np.flatnonzero(counts.any((1, 2))).tolist() or [0]
    layers = np.flatnonzero(counts.any((0, 2))).tolist()
    if wanted is not None and not any(step in wanted for step in steps):
        raise no_step_in(path, wanted, steps[0], steps[-1])
    steps = [step for step in steps if wanted is None or step in wanted]
    used = counts[steps][:, layers or slice(None)]
    used = used.astype(np.float64 if used.dtype.kind == "f" else np.int64)
    return Statistics(used, tuple(steps), tuple(layers) or None, counts.shape[1], None)


def _read_folder(folder: Path, wanted: range | None) -> Statistics:
    files = sorted(folder.glob("rank*.safetensors"))
    if not files or not (folder / META).exists():
        raise MoeExtError(
            f"{folder}: needs {META} and rank*.safetensors, or *{SUFFIX}. Give the run_log_path "
            "or statistics_path of a run that has recorded a step."
        )
    meta = read_document(folder / META)
    with naming(folder / META):
        num_experts = whole_number("num_experts", meta.get("num_experts"))
        own = _own_part(meta)
    if own and {file.name for file in files} != {
        f"rank{rank}.safetensors" for rank in range(min(own["ep_size"], len(files) + 1))
    }:
        raise MoeExtError(
            f"{folder}: the run wrote rank0 to rank{own['ep_size'] - 1}, but the folder has other "
            "rank files or lacks some. Copy it whole, and keep runs apart."
        )
    true_steps = _true_steps(folder / STEPS) if own else []
    # Our iterations count up from the first step.
    step_of = dict(enumerate(true_steps, true_steps[0] if true_steps else 0))
    totals: dict[_Key, Any] = {}
    last = []

    def is_wanted(iteration: int) -> bool:
        return wanted is None or step_of.get(iteration, iteration) in wanted

    for file in with_progress(files, "Reading ranks"):
        with naming(file):
            last.append(_add_rank(file, totals, num_experts, own.get("run"), is_wanted))
    iterations = sorted({iteration for iteration, _ in totals})
    layers = sorted({layer for _, layer in totals})
    if own and min(last) < max(last):
        iterations = [iteration for iteration in iterations if iteration <= min(last)]
        warnings.warn(
            f"{folder}: some ranks lack the newest step, so it is left out. The run stopped while "
            "writing it, or is still running.",
            MoeExtWarning,
            stacklevel=3,
        )
    if not iterations:
        raise MoeExtError(f"{folder}: the rank files hold no steps. Record a longer run.")
    if own and not (true_steps and len(_true_steps(folder / STEPS)) >= len(iterations)):
        raise MoeExtError(
            f"{folder / STEPS}: needs {len(iterations)} step numbers, one per line. Copy it again."
        )
    if own:  # A running job may have added steps since the list was read.
        iterations = iterations[: len(true_steps)]
    steps = [step_of.get(iteration, iteration) for iteration in iterations]
    iterations = list(filter(is_wanted, iterations))
    if not iterations:
        raise no_step_in(folder, wanted, min(steps), max(steps))
    try:
        counts = np.array([[totals[step, layer] for layer in layers] for step in iterations])
    except KeyError as error:
        raise MoeExtError(
            f"{folder}: no file has the (iteration, layer) {error}. Copy every rank's file."
        ) from None
    steps = [step for step in steps if wanted is None or step in wanted]
    if own and layers[-1] >= own["num_model_layers"]:
        raise MoeExtError(f"{folder}: {META} has too few layers for the counts. Copy it again.")
    with naming(folder):
        load_array("The counts", counts)
    return Statistics(counts, tuple(steps), tuple(layers), own.get("num_model_layers"), len(files))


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


def _add_rank(
    path: Path,
    totals: dict[_Key, Any],
    num_experts: int,
    run: str | None,
    is_wanted: Callable[[int], bool],
) -> int:
    """Add one file's counts to `totals`, or 0 where not wanted. Returns its last iteration."""
    last = -1
    try:
        with safe_open(path, framework="numpy") as file:
            if run is not None and (file.metadata() or {}).get("run") != run:
                raise MoeExtError(f"from another run than {META}. Keep each run in its own folder.")
            for name in file.keys():  # noqa: SIM118 (it is not a dict)
                key = re.fullmatch(r"([0-9]+)_([0-9]+)", name)
                place = (int(key[1]), int(key[2])) if key else (-1, -1)
                last = max(last, place[0])
                totals.setdefault(place, 0)
                if key and not is_wanted(place[0]):
                    continue
                row = file.get_tensor(name)
                if not key or row.shape != (num_experts,) or row.dtype.kind not in "iu":
                    raise MoeExtError(
                        f"{name!r} is {row.dtype} {list(row.shape)}. Each tensor must be named "
                        f"<iteration>_<layer> and hold {num_experts} integers, as {META} says."
                    )
                totals[place] += row.astype(np.int64)
    except (SafetensorError, OSError, TypeError) as error:
        raise MoeExtError(f"cannot be read as safetensors ({error}). Copy it again.") from None
    return last


def _true_steps(path: Path) -> list[int]:
    with open_text(path) as text:
        return list(map(int, takewhile(str.isdecimal, text.read().split())))
