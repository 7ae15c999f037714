"""Faults planted in vLLM's own rollouts, and what the training step says about each."""

import dataclasses
import fnmatch
import re
import warnings

from tests.support import data, jobs, ranks

# isort: split
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import megatron_moe_ext as ext
from megatron_moe_ext.cli import main
from megatron_moe_ext.launcher.batches import Dataset
from megatron_moe_ext.launcher.checkpoint import Checkpoint
from megatron_moe_ext.launcher.model import build_model
from megatron_moe_ext.launcher.passes import forward_backward
from megatron_moe_ext.launcher.settings import Job
from tests.distributed.test_launcher import changed_model

QWEN = "qwen3moe_dense0"
# The trainer's weights that change, by Megatron's name and the checkpoint's, and the factor.
IN_WEIGHTS = {
    "Corrupted expert weights": ("layers.1.mlp.experts", "*layers.1.mlp.experts*", -1),
    "A wrong temperature": ("output_layer", "lm_head*", 0.7),
}
BAD = 26  # of 64
LAYOUTS = {"one rank": {}, "split": dict(pp=2, cp=2, ep=2, ranks=8, packed=True)}


def changed(rollouts, change, only=None):
    """`change` makes a rollout's rows `[tokens - 1, layers, topk]` from a copy of them."""

    def one(rollout):
        ids = change(rollout.routes.expert_ids[:-1].copy(), rollout)
        return dataclasses.replace(rollout, routes=ext.Routes(ids, num_tokens=len(ids) + 1))

    return [one(item) if only in (None, n) else item for n, item in enumerate(rollouts)]


def renamed(ids, _):
    ids[:, 1:] = np.random.default_rng(0).permutation(16)[ids[:, 1:]]
    return ids


def two_moved(ids, _):
    ids[:, 1:] = np.array([1, 0, *range(2, 16)])[ids[:, 1:]]
    return ids


def frozen(ids, rollout):
    ids[rollout.prompt_length :] = ids[rollout.prompt_length - 1]
    return ids


def one_layer(ids, _):
    ids[:, 2] = np.random.default_rng(0).permutation(ids[:, 2])
    return ids


class Bench:
    """One rank's part of the real checkpoint."""

    def __init__(self, model=QWEN, kind="bf16", plugin=None, **settings):
        self.job = jobs.replay_job(model, kind, micro_batch_size=16, **settings)
        checkpoint = Checkpoint(self.job.model)
        self.rollouts = self.job.load_rollouts()
        self.model, self.plugin = build_model(self.job, checkpoint), plugin or {}
        self.restart()

    def restart(self):
        ext.remove_patches()
        ext.apply_patches(self.plugin)
        self.moe = ext.attach(self.model)

    def step(self, rollouts, prompts=True):
        """The report, also of a step that `self.stop` ended. Samples are named by number."""
        named = [
            ext.Sample(item.token_ids, item.prompt_length, routes=item.routes, name=number)
            for number, item in enumerate(rollouts)
        ]
        batches, self.stop = Dataset(named, self.job).micro_batches(), None
        samples = [batch.samples for batch in batches]
        if not prompts:
            samples = [[dataclasses.replace(s, prompt_length=0) for s in part] for part in samples]

        def forward_step(batches, chunk):
            return chunk(**next(batches).inputs), lambda output: (output.sum(), {})

        with warnings.catch_warnings(record=True) as self.alarms:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", ext.MoeExtWarning)
            try:
                with torch.no_grad(), self.moe.step(samples) as report:
                    forward_backward(forward_step, self.model, batches, forward_only=True)
            except ext.FindingError as error:
                self.stop = error
                assert error.findings == report.findings
        return report

    def findings(self, rollouts, **options):
        """Of a run's first step, which has no history to go by."""
        self.restart()
        return self.step(rollouts, **options).findings

    def scale(self, name, factor):
        """The layers that tests scale are on the first stage, and so keep their numbers."""
        for path, weight in self.model[0].named_parameters():
            if name in path and (name == "output_layer" or self.model[0].pre_process):
                weight.data *= factor


@pytest.fixture(scope="module")
def planted():
    """The rollouts with each fault."""

    def older_routes():
        bench = Bench()
        bench.scale("layers.0.mlp", 0.85)
        found = []
        for rollout in bench.rollouts:
            tokens = torch.tensor(rollout.token_ids)[None]
            with torch.no_grad(), bench.moe.record([tokens.numel()]) as recorded:
                bench.model[0](tokens, None, None)
            found.append(recorded[0].expert_ids)
        return bench.rollouts, found

    [(rollouts, older)] = ranks.run(1, older_routes)
    by_name = {rollout.name: ids for rollout, ids in zip(rollouts, older, strict=True)}

    def stale(ids, rollout):
        cached = (rollout.prompt_length - 1) // 16 * 16  # whole blocks of the prefix cache
        ids[:cached, 1:] = by_name[rollout.name][:cached]
        return ids

    many = (rollouts * 3)[:64]

    def other_request(ids, rollout):
        if rollout.prompt_length > 60:
            ids[32:48] = ids[:16]
        return ids

    return {
        "A reused cache block": changed(many, other_request),
        "A token shift": changed(rollouts, lambda ids, _: np.roll(ids, -1, 0)),
        "A layer shift": changed(rollouts, lambda ids, _: np.roll(ids, 1, 1)),
        "Physical ids": changed(rollouts, renamed),
        "Two experts swapped": changed(rollouts, two_moved),
        "A stale prefix cache": changed(rollouts, stale),
        "Frozen generated rows": changed(rollouts, frozen),
        "One bad sample among 64": changed(many, lambda ids, _: ids[::-1], BAD),
        "One shifted sample among 64": changed(many, lambda ids, _: np.roll(ids, 1, 0), BAD),
        "One bad layer": changed(rollouts, one_layer),
    } | dict.fromkeys(IN_WEIGHTS, rollouts)


def documented(column):
    """A column of the manual's table, by fault."""
    page = (data.ROOT / "docs/background/checks.md").read_text()
    _, _, *lines = page[page.index("| Planted fault") :].split("\n\n")[0].splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines]
    return {row[0]: row[column] for row in rows}


def causes(findings):
    return ", ".join(found["cause"] for found in findings) or "-"


@pytest.mark.parametrize("parallel", LAYOUTS.values(), ids=LAYOUTS)
def test_the_step_names_each_fault(planted, parallel):
    def rank():
        bench, found, stops, printed = Bench(parallel=parallel), {}, {}, {}
        assert bench.findings(bench.rollouts) == [] and not bench.alarms
        for fault, rollouts in planted.items():
            name, _, factor = IN_WEIGHTS.get(fault, ("", "", 1))
            bench.scale(name, factor)
            found[fault], stops[fault] = bench.findings(rollouts), bench.stop and str(bench.stop)
            printed[fault] = [str(alarm.message) for alarm in bench.alarms]
            bench.scale(name, 1 / factor)
        return (found, stops), printed

    results, printed = zip(*ranks.run(parallel.get("ranks", 1), rank), strict=True)
    assert all(result == results[0] for result in results)
    found, stops = results[0]
    assert {fault: causes(findings) for fault, findings in found.items()} == documented(4)
    assert {fault: "Yes" if stop else "No" for fault, stop in stops.items()} == documented(5)
    for fault, findings in found.items():
        assert [len(some[fault]) for some in printed if some[fault]] == [1] * (
            findings != [] and not stops[fault]
        )
        layer = 2 if fault in ("One bad layer", "Corrupted expert weights") else 1
        assert all(item.layer == item["layer"] for item in findings)
        assert min((item.layer for item in findings), default=layer) == layer
        assert "among 64" not in fault or findings[0].samples == [str(BAD)]
        assert not stops[fault] or findings[0].remedy in stops[fault]
    [warning] = printed[0]["Corrupted expert weights"]
    assert "Step 0 goes on. Cause: weights. The first bad layer is 2. Seen in " in warning


@pytest.mark.slow
def test_the_commands_name_each_fault(planted, tmp_path):
    # The reader itself refuses MoE layers that come first, so these are shifted the other way.

    def job(number, fault):
        path, model = tmp_path / f"{number}.safetensors", data.MODELS[QWEN]
        ext.save_rollouts(path, planted[fault])
        if fault in IN_WEIGHTS:
            _, pattern, factor = IN_WEIGHTS[fault]
            model = changed_model(
                tmp_path / str(number),
                lambda weights: [weights[k].mul_(factor) for k in fnmatch.filter(weights, pattern)],
            )
        quiet = {"min_agreement": 0, "max_fallback_fraction": 1}
        return Job(model=model, rollouts=[path], micro_batch_size=32, plugin=quiet)

    todo = {fault: job(number, fault) for number, fault in enumerate(planted)}
    results = dict(zip(todo, jobs.run(*todo.values()), strict=True))
    for column, key in [(2, "diagnosis"), (3, "verdict")]:
        named = {fault: causes(result[key]["findings"]) for fault, result in results.items()}
        assert named == documented(column)
    said = {"-": ": ok", "Frozen rows": "frozen rows", "A dense layer has routes": "is dense"}
    for fault, wanted in documented(1).items():
        arguments = ["check", str(todo[fault].rollouts[0]), "--model", str(todo[fault].model)]
        result = CliRunner().invoke(main, arguments)
        assert said[wanted] in " ".join(result.output.split()), fault
        assert result.exit_code == (wanted != "-"), fault


def test_faults_in_a_part_of_each_sample_need_no_prompt_lengths(planted):
    def rank():
        bench = Bench()
        for fault in ("Frozen generated rows", "A stale prefix cache"):
            assert causes(bench.findings(planted[fault], prompts=False)) == documented(4)[fault]

    ranks.run(1, rank)


def test_a_small_fall_is_judged_by_the_runs_own_history():
    def rank():
        bench = Bench()
        assert bench.step(bench.rollouts).findings == []
        bench.scale("layers.0.mlp", 0.92)
        report = bench.step(bench.rollouts)
        assert 0.5 < report.layer_agreement.min() < report.layer_agreement.max() < 0.83
        assert [found["cause"] for found in report.findings] == ["weights"]
        # With no history, it may be a model that always agrees so little.
        assert bench.findings(bench.rollouts) == []

    ranks.run(1, rank)


def test_full_agreement_sets_no_standard():
    def rank():
        bench = Bench(kind="fp32")
        assert bench.step(bench.rollouts).metrics()["moe/agreement"] == 1
        bench.scale("layers.0.mlp", 0.92)
        assert bench.step(bench.rollouts).findings == []

    ranks.run(1, rank)


def test_a_generation_that_repeats_a_near_tie_raises_no_alarm(planted):
    """Rounding flips one near tie in layer 1, for each of the many times that its token comes."""

    def rank():
        bench, loops = Bench(plugin={"ignored_causes": ["stale_prefix"]}), []
        for period in ([66], [11], [31, 58]):
            tokens = torch.tensor([[1, 218, 165, 133, 73, *period * (600 // len(period))]])
            with torch.no_grad(), bench.moe.record([605]) as recorded:
                bench.model[0](tokens, None, None)
            ids = np.pad(recorded[0].expert_ids, ((0, 0), (1, 0), (0, 0)))
            ids[5:, 1, -1] = min(set(range(16)) - set(ids[5:, 1].ravel()))
            loops.append(ext.Rollout(tokens[0].numpy(), 5, np.zeros(600), ext.Routes(ids)))
        bench.job = dataclasses.replace(bench.job, micro_batch_size=3)
        assert bench.step(bench.rollouts).findings == []
        report = bench.step(loops + bench.rollouts)
        assert report.layer_agreement[0] < 0.5 and report.findings == []
        # Nor do loops hide a fault.
        assert causes(bench.findings(loops + planted["Physical ids"])) == "physical_ids"
        assert bench.findings(planted["A stale prefix cache"]) == []  # as that cause is ignored

    ranks.run(1, rank)


def test_rollouts_of_one_prompt_with_swapped_routes():
    def rank():
        bench = Bench()
        a, b = bench.rollouts[12:14]
        swapped = [dataclasses.replace(x, routes=y.routes.expert_ids) for x, y in [(a, b), (b, a)]]
        [found] = bench.findings(swapped + bench.rollouts[:12])
        assert (found["cause"], found["samples"]) == ("wrong_sample", ["0", "1"])
        assert re.search(r"By quarter, .* and then( \d%,?){4}", found["evidence"])

    ranks.run(1, rank)


def test_the_ways_out_work_and_must_be_taken_on_all_ranks(planted):
    def rank():
        bench = Bench(parallel={"ep": 2})
        bench.step(planted["A token shift"])
        assert str(bench.stop).endswith("add token_shift to ignored_causes.")
        for bench.plugin in ({"ignored_causes": ["token_shift"]}, {"min_agreement": 0}):
            assert bench.findings(planted["A token shift"]) == [] and not bench.stop
        bench.plugin = {"strict": True}
        assert (
            causes(bench.findings(planted["A stale prefix cache"])) == "stale_prefix" and bench.stop
        )
        bench.plugin = {"min_agreement": torch.distributed.get_rank()}
        with pytest.raises(ext.MoeExtError, match="min_agreement differs between ranks"):
            bench.restart()

    ranks.run(2, rank)


@pytest.mark.slow
def test_thirty_updates_on_the_same_rollouts_raise_no_alarm():
    settings = dict(steps=30, lr=1e-5, micro_batch_size=23, plugin={"strict": True})
    [steps] = jobs.run(jobs.train_job(**settings))
    assert steps[-1]["moe/agreement"] < steps[0]["moe/agreement"]


def test_the_report_equals_agreement_counted_by_sets():
    def rank():
        bench = Bench(parallel=dict(cp=2, pp=2, packed=True), plugin=gaps_allowed)
        return bench.step(changed(bench.rollouts, gappy))

    def oracle():
        bench, equal, missing = Bench(plugin=gaps_allowed), [], []
        for rollout in changed(bench.rollouts, gappy):
            tokens = torch.tensor(rollout.token_ids)[None]
            with torch.no_grad(), bench.moe.replay([rollout.routes], observe=True) as own:
                bench.model[0](tokens, None, None)
            for at, layer in np.ndindex(tokens.numel() - 1, 3):
                ids = set(rollout.routes.expert_ids[at, layer + 1])
                missing.append((layer, ids == {-1}))
                if ids != {-1}:
                    same = ids == set(own[0].expert_ids[at, layer])
                    equal.append((layer, at >= rollout.prompt_length, same))
        return np.array(equal), np.array(missing)

    def gappy(ids, _):
        ids[2:5, 2] = -1
        return ids

    gaps_allowed = {"max_fallback_fraction": 1}
    report, [(equal, missing)] = ranks.run(4, rank)[0], ranks.run(1, oracle)
    by_layer = [equal[equal[:, 0] == m, 2].mean() for m in range(3)]
    assert report.layer_agreement == pytest.approx(by_layer)
    assert report.layer_missing == pytest.approx(missing[:, 1].reshape(-1, 3).mean(axis=0))
    wanted = {
        "moe/agreement_worst_layer": min(by_layer),
        "moe/agreement_prompt": equal[equal[:, 1] == 0, 2].mean(),
        "moe/agreement_generated": equal[equal[:, 1] == 1, 2].mean(),
        "moe/replayed_fraction": 1 - missing[:, 1].mean(),
    }
    assert {key: report.metrics()[key] for key in wanted} == pytest.approx(wanted)


def test_no_replay_does_not_look_like_agreement():
    [[step]] = jobs.run(jobs.train_job(mode="off"))
    assert step["moe/agreement"] == step["moe/proved_fraction"] == 0
    assert step["moe/replayed_fraction"] == step["moe/agreement_worst_layer"] == 0
    assert step["moe/agreement_prompt"] == step["moe/agreement_generated"] == 0
