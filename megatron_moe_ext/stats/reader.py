"""Reading expert counts: our log and folders, TensorRT-LLM's, and SGLang's `logical_count`."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from megatron_moe_ext.checks import brief, load_array, whole_number
from megatron_moe_ext.errors import MoeExtError, naming
from megatron_moe_ext.files import PathLike, local_path, read_document
from megatron_moe_ext.stats.log import SUFFIX, log_files
from megatron_moe_ext.stats.log_reader import read_log
from megatron_moe_ext.stats.rank_reader import META, launch_folders, read_rank_files
from megatron_moe_ext.stats.statistics import Statistics, no_step_in


def read_statistics(
    path: PathLike, *, steps: range | None = None, num_model_layers: int | None = None
) -> Statistics:
    """Read a run log, a statistics folder or SGLang's recorded counts, also during the run.

    The launches of a resumed run are joined, and each replaces what earlier ones wrote from its
    first step on. In an SGLang file, steps are places in the recorder's circular buffer, so they
    may be out of order. Its all-zero steps are left out, and its all-zero layers count as dense.

    Args:
        path: A run log's folder or one of its files, a folder of rank files from this plugin or
            TensorRT-LLM, or a .json or .pt file with SGLang's `logical_count`.
        steps: Only these steps. Each count that is read takes 8 bytes of memory.
        num_model_layers: The layer count, dense ones included, which TensorRT-LLM's folders lack.
    """
    path, steps = local_path(path), range(sys.maxsize) if steps is None else steps
    if not isinstance(steps, range):
        raise MoeExtError(f"steps is {brief(steps)}. Give a range, such as range(100, 200).")
    steps = steps if steps.step > 0 else steps[::-1]
    if not os.path.exists(path):
        raise MoeExtError(f"{path}: cannot be read, as there is none. Give the path of a run.")
    if path.name == META or path.match("rank*.safetensors"):
        raise MoeExtError(f"{path} is one file of a statistics folder. Give the folder.")
    if log_files(path) and (path / META).exists():
        raise MoeExtError(
            f"{path} holds both a run log and rank files, which may be from different runs. Move "
            f"*{SUFFIX} to a folder of their own."
        )
    if log_files(path) or (SUFFIX in path.suffixes and not path.is_dir()):
        found = read_log(path, steps)
    elif not path.is_dir():
        found = _read_sglang(path, steps)
    elif launch_folders(path):
        found = read_rank_files(path, steps)
    else:
        raise MoeExtError(
            f"{path}: needs {META} and rank*.safetensors, or *{SUFFIX}. Give the run_log_path "
            "or statistics_path of a run that has recorded a step."
        )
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


def _read_sglang(path: Path, wanted: range) -> Statistics:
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
    if not any(step in wanted for step in steps):
        raise no_step_in(path, wanted, steps[0], steps[-1])
    steps = [step for step in steps if step in wanted]
    used = counts[steps][:, layers or slice(None)]
    used = used.astype(np.float64 if used.dtype.kind == "f" else np.int64)
    return Statistics(used, tuple(steps), tuple(layers) or None, counts.shape[1], None)
