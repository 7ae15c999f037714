"""The loop on a real vLLM. It needs the server of examples/live/run.sh:

examples/live/run.sh python -m benchmarks.live curves
"""

import dataclasses
import json
import re
import warnings

import click
import numpy as np

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import VLLM, Policy, advantages, train
from megatron_moe_ext.launcher.settings import EngineSettings, read_train_job
from tests.support import ranks
from tests.support.data import ROOT

PLOT, STEPS = ROOT / "docs" / "live.png", ROOT / "build" / "live.json"
MODES = {"off": ("No replay", "C1"), "r3": ("R3", "C0")}
PANELS = {
    "k3_kl": "k3 against the engine",
    "max_logprob_gap": "Largest log-prob gap",
    "engine_agreement": "Own top-k equals the engine's",
    "reward": "Mean reward",
}
TEXTS = [
    "def is_prime(n):",
    "The river had been rising for three days, and",
    "Question: What is 17 times 23? Work it out step by step. Answer:",
    "A mixture-of-experts model differs from a dense one in that",
]


def _run(job):
    """The steps' metrics, and the alarms."""
    steps = []
    with warnings.catch_warnings(record=True) as alarms:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", ext.MoeExtWarning)
        train.run(job, lambda event, **fields: steps.append(fields) if event == "step" else None)
    return steps, [str(alarm.message) for alarm in alarms]


def _plot(table):
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(8, 5.2), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    for key, axes in panels.items():
        for mode, (label, color) in MODES.items():
            axes.plot(table[mode][key].T, color=color, alpha=0.3, linewidth=0.8)
            axes.plot(table[mode][key].mean(axis=0), color=color, label=label)
        axes.set_title(PANELS[key], fontsize=10)
    for key in ("k3_kl", "max_logprob_gap"):
        panels[key].set_yscale("log")
    for key in ("engine_agreement", "reward"):
        panels[key].set_xlabel("Step")
    panels["engine_agreement"].yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    panels["reward"].legend(frameon=False)
    figure.savefig(PLOT, dpi=110)


@click.group()
@click.option("--url", help="The server's, if it is not that of configs/live.yaml.")
@click.pass_context
def main(context, url):
    job = read_train_job(ROOT / "configs" / "live.yaml")
    plugin = dataclasses.replace(job.plugin, run_log_path=None, placement=None)
    engine = EngineSettings(url=url) if url else job.engine
    context.obj = dataclasses.replace(job, engine=engine, plugin=plugin, checkpoint_path=None)


@main.command()
@click.pass_obj
def curves(job):
    """Three seeds with R3 and without replay. Writes docs/live.png."""
    runs = {mode: [] for mode in MODES}
    STEPS.parent.mkdir(exist_ok=True)
    for seed in range(3):
        for mode in MODES:
            this = dataclasses.replace(job, mode=mode, seed=seed)
            steps, alarms = ranks.run(2, _run, this, timeout=3600)[0]
            runs[mode].append(steps)
            STEPS.write_text(json.dumps(runs))
            k3 = np.mean([step["k3_kl"] for step in steps])
            print(f"seed {seed}, {mode}: mean k3 {k3:.2e}, alarms: {alarms}", flush=True)
    table = {
        mode: {key: np.array([[step[key] for step in run] for run in own]) for key in own[0][0]}
        for mode, own in runs.items()
    }
    _plot(table)
    for mode, columns in table.items():
        for key in [*PANELS, "moe/rank_imbalance_unbalanced", "moe/rank_imbalance"]:
            values = columns[key]
            print(f"{mode:4}{key:32}mean {values.mean():.4g}, largest {values.max():.4g}")
        print(f"{mode:4}reward in the first and last 5 steps:", end="")
        print(*(f" {run[:5].mean():.2f} to {run[-5:].mean():.2f}" for run in columns["reward"]))
    off, r3 = table["off"]["k3_kl"], table["r3"]["k3_kl"]
    print(f"k3 without replay over R3's: {off.mean() / r3.mean():.2f}", end="")
    print(f", by seed {np.round(off.mean(axis=1) / r3.mean(axis=1), 2)}")


class _Skipping(VLLM):
    """After the first update it withholds the requests to one path."""

    skipped = None

    def _request(self, method, path, *args, **kwargs):
        return {} if path == self.skipped else super()._request(method, path, *args, **kwargs)


def _cause(message):
    """The check that spoke and the cause that it named, or else the whole message."""
    for check, label in [("k3", "Likely cause"), ("routes", "Cause")]:
        if named := re.search(rf"{label}: (\w+)", message):
            return f"{check}: {named[1]}"
    return message


def _first_caught(job, skipped):
    """After how many stale updates each check first spoke."""
    policy, (prompts, reward) = Policy(**job.policy_arguments()), job.load_task()
    engine, caught = _Skipping(job.engine.url, policy), {}
    engine.update_weights()
    engine.skipped = skipped
    for step in range(job.steps + 1):
        with warnings.catch_warnings(record=True) as alarms:
            warnings.simplefilter("always")
            rollouts = engine.generate(
                prompts[step % 8 :: 8], reward, n=4, max_tokens=12, seed=step
            )
            try:
                policy.check(old := policy.score(rollouts))
                policy.train(old, advantages(rollouts))
            except ext.MoeExtError as error:
                return caught | {f"stop: {_cause(str(error))}": step}
        for text in (str(alarm.message) for alarm in alarms if alarm.category is ext.MoeExtWarning):
            caught.setdefault(_cause(text), step)
        try:
            engine.update_weights()
        except ext.MoeExtError as error:
            engine._step = policy.moe.step_number  # or generate() would try again
            caught.setdefault("probe: " + str(error).split(" ", 4)[4].split(":")[0], step + 1)
    return caught


@main.command()
@click.option("--steps", default=10)
@click.pass_obj
def faults(job, steps):
    """Skip the weight update or the cache reset, and see which check notices when."""
    for dtype, lr in [("bf16", 3e-4), ("bf16", 1e-6), ("fp32", 1e-6), ("fp32", 1e-8)]:
        for skipped in (None, "/collective_rpc", "/reset_prefix_cache"):
            this = dataclasses.replace(job, dtype=dtype, lr=lr, steps=steps)
            caught = ranks.run(2, _first_caught, this, skipped, timeout=3600)[0]
            print(f"{dtype}, lr {lr:g}, skipping {skipped}: {caught}", flush=True)


def _truncated(job, seeds):
    """The mismatch under R3 of sampling that keeps every token, and of top-p 0.9."""
    policy, (prompts, _) = Policy(**job.policy_arguments()), job.load_task()
    everything, found = 256, {}  # the demo model's vocabulary
    for top_p in (1.0, 0.9):
        engine = VLLM(job.engine.url, policy, top_p=top_p, top_k=everything)
        batches = (engine.generate(prompts[:8], n=8, max_tokens=24, seed=s) for s in range(seeds))
        rollouts = [item for batch in batches for item in batch]
        bare = [dataclasses.replace(item, sampling_mask=None) for item in rollouts]
        theirs = np.concatenate([item.logprobs for item in rollouts])
        for name, these in [("with the mask", rollouts), ("without it", bare)]:
            ours = policy.score(these).logprobs
            k3, ratios = ext.mismatch_metrics(ours, theirs)["k3_kl"], np.exp(ours - theirs)
            error = ratios.std(ddof=1) / np.sqrt(len(ratios))
            found[f"top-p {top_p}, {name}"] = (
                f"k3 {k3:.2e}, mean ratio {ratios.mean():.4f} ± {error:.4f}, {len(ratios)} tokens"
            )
    return found


@main.command()
@click.option("--seeds", default=3)
@click.pass_obj
def mask(job, seeds):
    """Top-p with and without its mask. ± is the standard error over tokens.

    The server must return sampling masks. tests/data/README.md describes one that does on a CPU.
    """
    for name, figures in ranks.run(2, _truncated, job, seeds, timeout=3600)[0].items():
        print(f"{name:28}{figures}")


def _one_round(url, model):
    policy = Policy(model, parallel={"ep": 2}, dtype="bf16", micro_batch_size=4)
    engine = VLLM(url, policy, timeout=500)
    rollouts = engine.generate([{"prompt": text} for text in TEXTS], n=4, max_tokens=48)
    scores = {mode: policy.score(rollouts, mode) for mode in MODES}
    figures = {mode: policy.check(scores[mode]) for mode in MODES}
    return figures, scores["r3"].report.metrics()["moe/agreement"], len(scores["r3"].logprobs)


@main.command("one-round")
@click.argument("model")
@click.pass_obj
def one_round(job, model):
    """Update, generate and score once, on the served MODEL, which needs a tokenizer."""
    figures, agreement, tokens = ranks.run(2, _one_round, job.engine.url, model, timeout=3600)[0]
    print(f"{tokens} generated tokens, agreement {agreement:.1%}")
    for mode, found in figures.items():
        print(f"{mode:4}k3 {found['k3_kl']:.2e}, largest gap {found['max_logprob_gap']:.3f}")


if __name__ == "__main__":
    main()
