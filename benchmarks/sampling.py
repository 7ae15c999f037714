"""Log-probs over the kept sets and their gradient, beside slime's own function.

python -m benchmarks.sampling SLIME_CHECKOUT
"""

import resource
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support import ranks

# isort: split
import click
import numpy as np
import torch
from megatron.core import parallel_state

import megatron_moe_ext as ext
from benchmarks.peers import only_modules

VOCABULARY, SEQUENCES, PROMPT, LARGEST_SET, COMPARED = 151_936, 4, 32, 100, 64


class _Head(torch.autograd.Function):
    """Makes logits `[1, tokens, V]` of repeated rows, and passes back the first rows' gradient."""

    @staticmethod
    def forward(ctx, rows, tokens):
        return rows.repeat(1, tokens // COMPARED, 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient[0, :COMPARED].clone(), None


def _samples(tokens):
    rng, length = np.random.default_rng(0), tokens // SEQUENCES
    for _ in range(SEQUENCES):
        sizes = rng.integers(1, LARGEST_SET + 1, length - PROMPT)
        sets = [rng.choice(VOCABULARY, size, replace=False) for size in sizes]
        yield ext.Sample([0] * PROMPT + [ids[0] for ids in sets], PROMPT, sampling_mask=sets)


def _ours(logits, samples):
    ids = np.concatenate([sample.token_ids for sample in samples])
    found = ext.sampling_logprobs(logits, samples, np.arange(len(ids))[None], tp_group=None)[0]
    return found.view(SEQUENCES, -1)[:, PROMPT - 1 : -1]


def _slimes(loss, chunk):
    def logprobs(logits, samples):
        masks, lengths = zip(*((s.sampling_mask, len(s.token_ids)) for s in samples), strict=True)
        _, found = loss.get_log_probs_and_entropy(
            logits,
            args=SimpleNamespace(log_probs_chunk_size=chunk, allgather_cp=False),
            unconcat_tokens=[torch.from_numpy(sample.token_ids) for sample in samples],
            total_lengths=lengths,
            response_lengths=[length - PROMPT for length in lengths],
            top_p_token_ids=[torch.from_numpy(mask.token_ids) for mask in masks],
            top_p_token_offsets=[torch.from_numpy(mask.offsets) for mask in masks],
        )
        return torch.stack(found["log_probs"])

    return logprobs


def _measure(function, samples, tokens):
    """Seconds, the rise in peak resident bytes, the log-probs and some rows of the gradient."""
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    rows = torch.randn(COMPARED, VOCABULARY, requires_grad=True)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    logits = _Head.apply(rows, tokens)
    start = time.perf_counter()
    logprobs = function(logits, samples)
    del logits  # as Megatron's schedule does before backward
    logprobs.sum().backward()
    seconds = time.perf_counter() - start
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    return seconds, peak, logprobs.detach(), rows.grad.to_sparse()


@click.command()
@click.argument("slime", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--tokens", default=8192, help="A multiple of 1,024.")
@click.option("--chunk", default=1024, help="slime's --log-probs-chunk-size. -1 needs more memory.")
@click.option("--repeats", default=3)
def main(slime, tokens, chunk, repeats):
    """Each pass runs in a process of its own, and the two sides take turns."""
    torch.set_num_threads(1)
    samples, home = list(_samples(tokens)), "slime.backends.megatron_utils"
    with only_modules(
        slime, f"{home}.loss", f"{home}.cp_utils", "slime.utils.ppo_utils"
    ) as modules:
        sides = {"ours": _ours, "slime": _slimes(modules[0], chunk)}
    figures = np.empty((repeats, 2, 2))
    for turn in figures:
        ours, theirs = (ranks.run(1, _measure, f, samples, tokens)[0] for f in sides.values())
        torch.testing.assert_close(ours[2:], theirs[2:], atol=1e-5, rtol=0)
        turn[:] = ours[:2], theirs[:2]
    medians = np.median(figures, axis=0)
    for name, (seconds, peak) in zip(sides, medians, strict=True):
        print(f"{name:6}{seconds:6.2f} s, peak {peak / 1e9:.2f} GB with the logits")
    print("ours over slime's: time {:.2f}, memory {:.2f}".format(*medians[0] / medians[1]))


if __name__ == "__main__":
    main()
