"""How reading JSON Lines scales, on rollouts of 1,024 tokens x 48 layers x top-8 from vLLM."""

import base64
import io
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from megatron_moe_ext.models.shape import ModelShape
from megatron_moe_ext.rollouts.readers.read import read_rollouts

TOKENS, PROMPT = 1024, 256
SHAPE = ModelShape(num_layers=48, moe_layers=tuple(range(48)), num_experts=128, topk=8)
COUNTS = (20, 200)
REPEATS = 3


def run() -> list[tuple[str, str]]:
    line = _record()
    with tempfile.TemporaryDirectory() as folder:
        paths = {count: Path(folder) / f"{count}.jsonl" for count in COUNTS}
        for count, path in paths.items():
            with path.open("w") as file:
                file.writelines([line] * count)
        # CPU time, the best of several turns, so that other jobs on the machine count less.
        turns = [[_seconds(paths[count], count) for count in COUNTS] for _ in range(REPEATS)]
        peaks = [_peak_bytes(paths[count], count) for count in COUNTS]
    seconds = np.min(turns, axis=0)
    figures = [
        (
            f"Reading {count} rollouts, {count * len(line) / 1e6:.0f} MB of JSON Lines",
            f"{took:.2f} s, peak memory {peak / 1e6:.1f} MB",
        )
        for count, took, peak in zip(COUNTS, seconds, peaks, strict=True)
    ]
    return [
        *figures,
        ("Reading, time for ten times the rollouts", f"{seconds[1] / seconds[0]:.1f}x"),
    ]


def _record() -> str:
    rng, file = np.random.default_rng(0), io.BytesIO()
    scores = rng.random((TOKENS - 1, SHAPE.num_layers, SHAPE.num_experts), np.float32)
    np.save(file, scores.argsort()[..., : SHAPE.topk].astype(np.uint8))
    tokens = rng.integers(150_000, size=TOKENS).tolist()
    record = {
        "prompt_token_ids": tokens[:PROMPT],
        "token_ids": tokens[PROMPT:],
        "logprobs": np.log(rng.random(TOKENS - PROMPT)).tolist(),
        "routed_experts": base64.b64encode(file.getvalue()).decode(),
    }
    return json.dumps(record) + "\n"


def _seconds(path: Path, count: int) -> float:
    start = time.process_time()
    tokens = sum(rollout.routes.num_tokens for rollout in read_rollouts(path, model=SHAPE))
    assert tokens == count * TOKENS
    return time.process_time() - start


def _peak_bytes(path: Path, count: int) -> int:
    """What Python and numpy allocate while reading, beyond what the process held before."""
    tracemalloc.start()
    try:
        _seconds(path, count)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
