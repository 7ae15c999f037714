"""What replay costs and balancing wins in real Megatron steps, in paired runs."""

import time
from collections.abc import Callable
from typing import Any

from tests.support import layouts, models, ranks, training

# isort: split
import numpy as np
import torch
import torch.distributed as dist

import megatron_moe_ext as ext
from tests.support.models import Setup

Figures = list[tuple[str, str]]
ranks.STRICT = False


def _shape(layers: int, hidden: int, width: int, experts: int, topk: int) -> dict[str, Any]:
    return dict(
        num_layers=layers,
        moe_layer_freq=[1] * layers,
        hidden_size=hidden,
        moe_ffn_hidden_size=width,
        num_moe_experts=experts,
        moe_router_topk=topk,
    )


def _batch(ids: np.ndarray) -> training.MicroBatch:
    """Sequences of random tokens with the routes `ids` `[b, s, layers, topk]`."""
    tokens = torch.randint(models.VOCABULARY, ids.shape[:2], device=torch.cuda.current_device())
    inputs = dict(input_ids=tokens, position_ids=None, attention_mask=None, labels=tokens.roll(1))
    return training.MicroBatch(inputs, torch.ones_like(tokens), list(map(ext.Routes, ids)), {})


def _seconds(step: Callable[[], Any]) -> float:
    """A step ends by reading its loss, so it leaves no work on a GPU."""
    dist.barrier()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def _in_turns(cases: list[Callable[[], float]], turns: int) -> np.ndarray:
    """`[cases, turns]` seconds. The order is shuffled in each turn, and two turns warm up."""
    seconds, rng = np.empty((len(cases), turns + 2)), np.random.default_rng(0)
    for turn in seconds.T:
        for case in rng.permutation(len(cases)):
            turn[case] = cases[case]()
    return seconds[:, 2:]


def median(values: np.ndarray, style: str) -> str:
    """With its 95% bootstrap interval."""
    draws = np.random.default_rng(0).choice(values, (2000, len(values)))
    low, high = np.percentile(np.median(draws, axis=1), [2.5, 97.5])
    return f"{np.median(values):{style}} ({low:{style}} to {high:{style}})"


def _replay_seconds(setup: Setup, size: tuple[int, int], turns: int) -> np.ndarray:
    """As under R3: the last token of each sample has no route, and bears no loss."""
    ext.apply_patches()
    model = models.with_ddp(models.build(setup), setup)
    torch.manual_seed(dist.get_rank())
    moe, batches = ext.attach(model), [_batch(np.zeros((*size, 1, 1), int)) for _ in range(2)]
    for batch in batches:
        with torch.no_grad(), moe.record(batch.lengths) as routes:
            model[0](**batch.inputs)
        batch.mask[:, -1], facts = 0, dict(prompt_length=size[1] // 4, last_loss=size[1] - 1)
        batch.samples = [ext.Sample(r.token_ids, routes=r.expert_ids[:-1], **facts) for r in routes]

    def stock() -> float:
        ext.remove_patches()
        return _seconds(lambda: training.forward_backward(model, batches))

    def replayed() -> float:
        ext.apply_patches()
        moe = ext.attach(model)

        def step() -> None:
            with moe.step([batch.samples for batch in batches]):
                training.forward_backward(model, batches)

        return _seconds(step)

    return _in_turns([stock, replayed], turns)


def recomputed_pair(turns: int) -> list[list[float]]:
    """Seconds of stock and of replayed steps at EP=2, with full recompute."""
    setup = Setup(ep=2, model=_shape(4, 256, 128, 32, 8), run=layouts.FULL)
    return ranks.run(2, _replay_seconds, setup, (2, 128), turns, timeout=900)[0].tolist()


def replay() -> Figures:
    """Stock Megatron against a counted step that replays the routes it would have chosen."""
    if ranks.GPUS:  # layers of the size of Qwen3-30B-A3B's
        heads = dict(num_attention_heads=32, num_query_groups=4, kv_channels=128)
        shape = _shape(4, 2048, 768, 128, 8) | heads | layouts.BF16
        setup, size = Setup(te=ranks.HAS_TE, model=shape), (2, 8192 if ranks.HAS_TE else 2048)
    else:
        setup, size = Setup(model=_shape(4, 256, 128, 32, 8)), (2, 256)
    [(stock, replayed)] = ranks.run(
        1, _replay_seconds, setup, size, 120, gpu=ranks.GPUS > 0, timeout=1200
    )
    device = "GPU" if ranks.GPUS else "CPU"
    return [
        (f"Stock step on one {device}", f"{np.median(stock) * 1000:.0f} ms"),
        ("Added by replay, counting and the diagnosis", median(replayed / stock - 1, "+.1%")),
    ]


def _balancing_seconds(
    setup: Setup, size: tuple[int, int], turns: int, skews: list[float]
) -> tuple[np.ndarray, list[dict[str, float]]]:
    """For each power of Zipf's law in `skews`, without and with a spare slot: seconds, metrics."""
    ext.apply_patches(training.UNCHECKED)
    rng, settings = np.random.default_rng(dist.get_rank()), setup.settings
    experts, handles = settings["num_moe_experts"], []
    noise = rng.gumbel(size=(*size, settings["num_layers"], experts))

    def case(skew: float, spares: int) -> Callable[[], float]:
        keys = noise - skew * np.log(np.arange(1, experts + 1))
        batches = [_batch(np.argsort(-keys)[..., : settings["moe_router_topk"]])]
        model = models.with_ddp(models.build(setup), setup)
        handles.append(ext.attach(model, spare_experts_per_rank=spares))
        routing = training.replaying(handles[-1])
        return lambda: _seconds(lambda: training.forward_backward(model, batches, routing))

    seconds = _in_turns([case(skew, spares) for skew in skews for spares in (0, 1)], turns)
    return seconds, [moe.last_report.metrics() for moe in handles]


def skew_won_back(setup: Setup, size: tuple[int, int], turns: int, gpu: bool = False) -> Figures:
    [(seconds, metrics), _] = ranks.run(
        2, _balancing_seconds, setup, size, turns, [0, 1], gpu=gpu, timeout=900
    )
    uniform, uniform_on, skewed, skewed_on = seconds
    times, imbalance = np.median(seconds, axis=1) * 1000, metrics[2]["moe/rank_imbalance"]
    return [
        ("Step at EP=2, uniform routes", f"{times[0]:.0f} ms, balanced {times[1]:.0f} ms"),
        (
            f"Step at EP=2, routes of imbalance {imbalance:.2f}",
            f"{times[2]:.0f} ms, balanced {times[3]:.0f} ms",
        ),
        (
            "Skew's cost won back",
            median((skewed - skewed_on) / np.median(skewed - uniform), ".0%"),
        ),
        ("Added by balancing on uniform routes", median(uniform_on / uniform - 1, "+.1%")),
    ]


def balancing() -> Figures:
    """EP=2 on an expert-heavy model. It needs two GPUs, or two idle cores."""
    if ranks.GPUS >= 2:
        shape = _shape(2, 4096, 4096, 8, 2) | {"num_attention_heads": 32} | layouts.BF16
        return skew_won_back(Setup(ep=2, te=ranks.HAS_TE, model=shape), (16, 1024), 60, gpu=True)
    return skew_won_back(Setup(ep=2, model=_shape(2, 256, 1024, 8, 2)), (32, 64), 60)


# Experts of 6 MB and 512 tokens per rank, where a replica is dear beside the work that it takes.
LARGE_EXPERTS = Setup(ep=2, model=_shape(2, 512, 1024, 8, 2)), (8, 64)


def large_experts() -> Figures:
    return skew_won_back(*LARGE_EXPERTS, 60)


def skewed_pair(turns: int) -> tuple[list[list[float]], float]:
    """Seconds of steps with large experts, without and with balancing, and the bytes sent."""
    [(seconds, metrics), _] = ranks.run(
        2, _balancing_seconds, *LARGE_EXPERTS, turns, [1], timeout=900
    )
    return seconds.tolist(), metrics[1]["moe/balancing_bytes_sent"]
