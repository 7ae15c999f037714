"""How far Megatron's log-probs are from vLLM's bf16 ones, routed live and replayed."""

import json
import resource
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from megatron_moe_ext.cli.launching import run_jobs
from megatron_moe_ext.launcher.settings import Job
from tests.support import data

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def measure(name: str, model: Path) -> list[tuple[str, str]]:
    """In fp32 at EP=2, with one spare slot per rank."""
    job = Job(
        model=model,
        rollouts=[data.rollouts_file(name, "bf16")],
        parallel={"ep": 2},
        micro_batch_size=1,
        plugin={"spare_experts_per_rank": 1, "balance_for": "tokens"},
    )
    result = run_jobs([job], cpu_ok=True)["replay"]
    live, replayed = result["live"], result["replay"]
    before, after = result["rank_imbalance_unbalanced"], result["rank_imbalance"]
    return [
        (f"{name}: k3, live to replayed", f"{live['k3_kl']:.2e} to {replayed['k3_kl']:.2e}"),
        (
            f"{name}: largest log-prob gap",
            f"{live['max_logprob_gap']:.3f} to {replayed['max_logprob_gap']:.3f}",
        ),
        (f"{name}: agreement", f"{result['agreement']:.1%}"),
        (f"{name}: imbalance, without to with balancing", f"{before:.3f} to {after:.3f}"),
    ]


def small_models() -> list[tuple[str, str]]:
    return [figure for name, model in data.MODELS.items() for figure in measure(name, model)]


def _granite_folder() -> Path:
    """Downloads 2.7 GB on first use."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(GRANITE, allow_patterns=["config.json", "*.safetensors*"]))


def granite() -> list[tuple[str, str]]:
    return measure("granite", _granite_folder())


def sound_files() -> list[tuple[str, str]]:
    """What rounding leaves of the figure that the verdict limits, on one rank."""
    figures = []
    for name, model in (data.MODELS | {"granite": _granite_folder()}).items():
        for engine in ("bf16",) if name == "granite" else ("fp32", "bf16"):
            for trainer in ("fp32", "bf16"):
                job = Job(model=model, rollouts=[data.rollouts_file(name, engine)], dtype=trainer)
                result = run_jobs([job], cpu_ok=True)["replay"]
                verdict = result["verdict"]
                faults = len(verdict["findings"] + result["diagnosis"]["findings"])
                figure = f"capped k3 {verdict['capped_k3']:.1e}, {faults} faults"
                figures.append((f"{name}: vLLM in {engine}, Megatron in {trainer}", figure))
    return figures


def long_rollout(tokens: int = 8192, vocabulary: int = 151_936) -> list[tuple[str, str]]:
    """The tiny Qwen3-MoE with Qwen3's vocabulary. Made-up log-probs make it try temperatures."""
    source, random = data.MODELS["qwen3moe_dense0"], np.random.default_rng(0)
    config = json.loads((source / "config.json").read_text())
    weights = load_file(source / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name][random.integers(config["vocab_size"], size=vocabulary)]
    record = {
        "prompt_token_ids": [0],
        "token_ids": random.integers(vocabulary, size=tokens - 1).tolist(),
        "logprobs": [-1.0] * (tokens - 1),
        "routed_experts": np.tile([0, 1, 2, 3], (tokens - 1, 3, 1)).tolist(),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file(weights, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | {"vocab_size": vocabulary}))
        (folder / "long.json").write_text(json.dumps(record))
        job = Job(model=folder, rollouts=[folder / "long.json"], plugin={"min_agreement": 0})
        run_jobs([job], cpu_ok=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss  # in KiB on Linux
    return [(f"{tokens} tokens, vocabulary {vocabulary}: peak memory", f"{peak * 1024e-9:.2f} GB")]
