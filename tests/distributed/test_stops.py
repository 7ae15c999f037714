"""Under the default settings, wrong routes end a step and sound ones never do.

The model is the tiny Qwen3-MoE, and the routes are those that vLLM gave it in bf16.
"""

import dataclasses
import json
import pickle
import warnings
from contextlib import nullcontext

from tests.support import data, ranks

# isort: split
import numpy as np
import pytest
import torch
import torch.distributed as dist

import megatron_moe_ext as ext
from megatron_moe_ext.launcher.batches import Dataset
from megatron_moe_ext.launcher.passes import forward_backward
from tests.distributed.test_faults import Bench, changed, renamed


def stopped(cause, match=None):
    return pytest.raises(ext.FindingError, match=f"Cause: {cause}.*{match or ''}")


def inputs(samples, width=None):
    """A right-padded batch."""
    width = width or max(len(sample.token_ids) for sample in samples)
    rows = [np.pad(sample.token_ids, (0, width - len(sample.token_ids))) for sample in samples]
    return dict(input_ids=torch.tensor(np.stack(rows)), position_ids=None, attention_mask=None)


def train(bench, samples, routes=None, **options):
    """One plain forward and backward in a step. Returns its report."""
    bench.restart()
    with warnings.catch_warnings(record=True) as bench.alarms:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", ext.MoeExtWarning)
        with bench.moe.step() as report, bench.moe.replay(routes or samples, **options):
            bench.model[0](**inputs(samples)).sum().backward()
    return report


def recorded(bench, tokens, prompt_length):
    """Samples of these `tokens` `[b, T]`, with the router's own top-k as an engine gives it."""
    with torch.no_grad(), bench.moe.record([tokens.shape[1]] * len(tokens)) as own:
        bench.model[0](torch.tensor(tokens), None, None)
    return [
        ext.Sample(row, prompt_length, routes=routes.expert_ids[:-1])
        for row, routes in zip(tokens, own, strict=True)
    ]


def zeroed(where):
    def change(ids, sample):
        ids[where(sample)] = 0
        return ids

    return change


def bare(samples):
    return [ext.Routes(sample.routes.expert_ids) for sample in samples]


def test_routes_that_do_not_belong_stop_whether_or_not_the_cause_is_known():
    def rank():
        bench = Bench()
        rollouts = bench.rollouts
        for cause, change in [
            ("token_shift", lambda ids, _: np.roll(ids, 1, 0)),
            ("token_shift", lambda ids, _: np.roll(ids, 5, 0)),
            ("layer_shift", lambda ids, _: ids[:, [0, 3, 2, 1]]),
            ("physical_ids", renamed),
            ("unknown", lambda ids, _: np.roll(ids, 11, 0)),
            ("unknown", lambda ids, _: renamed(np.roll(ids, 1, 0), _)),
        ]:
            with stopped(cause) as stop:
                train(bench, changed(rollouts, change))
        copy = pickle.loads(pickle.dumps(stop.value))  # as Ray sends it to the driver
        assert copy.findings == stop.value.findings and str(copy) == str(stop.value)
        assert json.loads(json.dumps(dict(copy.findings[0])))["stops"] is True

        group = recorded(bench, np.random.default_rng(0).integers(256, size=(8, 40)), 0)
        with stopped("unknown"):
            train(bench, group, bare(group[1:] + group[:1]))

    ranks.run(1, rank)


def test_two_short_samples_with_each_others_routes_are_both_named():
    def rank():
        bench = Bench()
        short = recorded(bench, np.array([[7, 8, 9], [7, 5, 9]]), 1)
        samples = [*bench.rollouts[:16], *short]
        routes = [sample.routes for sample in samples[:16] + short[::-1]]
        quiet = {"min_agreement": 0, "max_fallback_fraction": 1}
        for bench.plugin in ({}, quiet):
            with stopped("wrong_tokens", "position 1 of 16, .* 8 where .* token 5") as stop:
                train(bench, samples, routes, names=range(18))
            assert stop.value.findings[0].samples == ["16", "17"]
        with pytest.raises(ext.MoeExtError, match="its token 1 is 8, but its routes were taken"):
            dataclasses.replace(short[0], routes=short[1].routes)

    ranks.run(1, rank)


def test_a_recording_knows_its_tokens():
    def rank():
        bench = Bench(parallel=dict(cp=2, pp=2, packed=True))
        batches = Dataset(bench.rollouts, bench.job).micro_batches()
        recordings = []

        def run(block):
            def forward_step(rest, chunk):
                batch = next(rest)
                with block(batch) as routes:
                    output = chunk(**batch.inputs)
                recordings.append(routes)
                return output, lambda output: (output.sum(), {})

            with torch.no_grad():
                forward_backward(forward_step, bench.model, batches, forward_only=True)

        run(lambda batch: bench.moe.record([len(item.token_ids) for item in batch.samples]))
        whole = {
            batch: bench.moe.gather(own) for batch, own in zip(batches, recordings, strict=True)
        }
        for routes, sample in zip(whole[batches[0]], bench.rollouts, strict=False):
            assert routes.token_ids.tolist() == sample.token_ids.tolist()
        run(lambda batch: bench.moe.replay(whole[batch]))
        assert bench.moe.last_report.metrics()["moe/proved_fraction"] == 1
        batches[1].inputs["input_ids"][0, 1] += 1
        with stopped("wrong_tokens", "micro-batch 1"):
            run(lambda batch: bench.moe.replay(whole[batch]))

    ranks.run(4, rank)


def test_micro_batches_in_another_order_are_named_on_every_rank():
    def rank():
        bench = Bench(parallel={"ep": 2})
        group = recorded(bench, np.random.default_rng(0).integers(256, size=(4, 6)), 0)
        order = [0, 1] if dist.get_rank() == 0 else [1, 0]
        with (
            stopped("wrong_tokens", "of sequence 0 of micro-batch 0 on DP rank 1"),
            bench.moe.step([group[:2], group[2:]]),
        ):
            for number in order:
                bench.model[0](**inputs(group[2 * number : 2 * number + 2]))

    ranks.run(2, rank)


def test_absent_routes_are_named():
    def rank():
        bench = Bench()
        long = recorded(bench, np.random.default_rng(0).integers(256, size=(4, 256)), 236)
        assert train(bench, long).findings == []
        uncaptured = changed(long, zeroed(lambda sample: np.s_[236:]))
        for routes in (uncaptured, bare(uncaptured)):
            with stopped("missing", "The generated tokens lack 100.0%"):
                train(bench, long, routes)
        with stopped("missing", "Layer 2 lacks 100.0%"):
            train(bench, changed(long, zeroed(lambda sample: np.s_[:, 1])))
        for failed in ([None] * 4, changed(long, zeroed(lambda sample: np.s_[:]))):
            with stopped("missing"):
                train(bench, long, failed)
            assert bench.moe.last_report.metrics()["moe/agreement"] == 0

        with stopped("missing", "The step lacks 50"), bench.moe.step():
            with bench.moe.replay(long):
                bench.model[0](**inputs(long))
            bench.model[0](**inputs(long))  # a forward that the trainer forgot

    ranks.run(1, rank)


def test_a_broken_engines_samples_are_a_finding_and_declared_ones_are_only_counted(tmp_path):
    def rank():
        bench = Bench(plugin={"run_log_path": tmp_path})
        samples = bench.rollouts[:20]
        report = train(bench, changed(samples, zeroed(lambda sample: np.s_[:]), only=7))
        [found] = report.findings
        assert (found.cause, found.samples, found.stops) == ("missing", [samples[7].name], False)
        assert report.metrics()["moe/findings"] == report.metrics()["moe/findings/missing"] == 1
        assert [str(found) in str(alarm.message) for alarm in bench.alarms] == [True]
        assert [item.cause for item in ext.read_statistics(tmp_path).findings[0]] == ["missing"]

        failed = [ext.Sample(sample.token_ids) for sample in samples[:8]]
        chosen = [
            dataclasses.replace(item, routes=item.routes.with_live(item.token_ids % 8 < 3))
            for item in samples
        ]
        later = [
            ext.Routes.from_vllm(ids[start:-1], num_tokens=len(ids), start=start)
            for ids, start in ((item.routes.expert_ids, item.prompt_length) for item in samples)
        ]
        for routes in (failed + samples[8:], chosen, pickle.loads(pickle.dumps(later))):
            report = train(bench, samples, routes)
            assert report.findings == bench.alarms == []
            assert report.metrics()["moe/fallback_fraction"] > 0.3

    ranks.run(1, rank)


def test_replay_without_a_step_is_checked_on_every_rank():
    def rank():
        bench = Bench(parallel={"ranks": 2})
        sound = bench.rollouts
        mine = changed(sound, lambda ids, _: np.roll(ids, dist.get_rank(), 0))
        with stopped("token_shift"), bench.moe.replay(mine):
            bench.model[0](**inputs(mine)).sum().backward()

        def forward_step(rest, chunk):
            with bench.moe.replay((batch := next(rest)).samples):
                return chunk(**batch.inputs), lambda output: (output.sum(), {})

        def score(samples):
            batches = Dataset(samples, bench.job).micro_batches()
            forward_backward(forward_step, bench.model, batches, forward_only=True)

        with stopped("token_shift"):
            score(mine)
        score(sound)
        assert bench.moe.step_number == 0 and bench.moe.last_report.findings == []

        def alone(routes):
            with torch.no_grad(), bench.moe.replay(routes):
                bench.model[0](**inputs(sound[: len(routes)]))

        alone([None])  # a failed sample may have a micro-batch to itself
        bench.restart()
        with stopped("missing", "No sample has a route"):
            alone([None] * 4)

    ranks.run(2, rank)


def test_an_optimizer_inside_the_step_does_not_get_ahead_of_the_checks():
    def rank():
        bench = Bench()
        [model] = bench.model
        optimizer, weight = torch.optim.SGD(model.parameters(), 1e-9), model.output_layer.weight
        shifted = changed(bench.rollouts, lambda ids, _: np.roll(ids, 1, 0))
        for samples, ends in [(shifted, stopped("token_shift")), (bench.rollouts, nullcontext())]:
            before = weight.clone()
            with ends, bench.moe.step([samples]):
                model(**inputs(samples)).square().sum().backward()
                optimizer.step()
            assert torch.equal(before, weight) == (samples is shifted)
        assert bench.moe.step_number == 1

    ranks.run(1, rank)


def test_a_reference_forward_inside_the_step_is_not_counted():
    def rank():
        bench = Bench()
        samples, [model] = bench.rollouts, bench.model
        wanted = train(bench, samples)
        with bench.moe.step() as report:
            with torch.no_grad():
                model(**inputs(samples))
            with bench.moe.replay(samples):
                model(**inputs(samples)).sum().backward()
        with bench.moe.step([samples[:9], samples[9:]]) as fed:
            for part in (samples[:9], samples[9:]):
                with torch.no_grad():
                    model(**inputs(part))
                model(**inputs(part)).sum().backward()
        tokens = sum(len(sample.token_ids) for sample in samples)
        for found in (report, fed):
            assert found.findings == [] and found.metrics()["moe/fallback_fraction"] == 0
            assert found.expert_counts.sum(1).tolist() == [4 * tokens] * 3
        assert report.metrics() == wanted.metrics()

    ranks.run(1, rank)


def test_a_padding_mask_counts_for_routes_that_are_stored_padded():
    def rank():
        bench, lengths = Bench(), np.array([64, 40, 20, 3])
        real = np.arange(64) < lengths[:, None]
        tokens = np.random.default_rng(0).integers(256, size=(4, 64)) * real
        routes = bare(recorded(bench, tokens, 0))
        stored = [
            ext.Routes(np.pad(r.expert_ids[: n - 1], [(0, 65 - n), (0, 0), (0, 0)]))
            for r, n in zip(routes, lengths, strict=True)
        ]
        with bench.moe.step() as report, bench.moe.replay(stored):
            bench.model[0](torch.tensor(tokens), None, None, padding_mask=torch.tensor(~real))
        assert report.expert_counts.sum(1).tolist() == [4 * lengths.sum()] * 3
        assert report.findings == [] and report.metrics()["moe/fallback_fraction"] == 0

    ranks.run(1, rank)


def test_wrong_weights_are_a_finding_in_every_step_and_never_a_stop():
    def rank():
        bench = Bench()
        bench.scale("layers.1.mlp.experts", -1)
        for _ in range(20):
            assert [found.cause for found in bench.step(bench.rollouts).findings] == ["weights"]
            assert len(bench.alarms) == 1 and not bench.stop

    ranks.run(1, rank)


@pytest.mark.parametrize("model", data.MODELS)
def test_sound_captures_and_8_bit_weights_give_no_finding(model):
    def rank():
        bench = Bench(model)
        files = (data.rollouts_file(model, kind) for kind in ("fp32", "bf16", "multi_turn"))
        for rollouts in (list(ext.read_rollouts(file)) for file in files if file.exists()):
            for part in [rollouts, *([item] for item in rollouts)]:
                assert train(bench, part).findings == []
        # The prompts of a group are copies, from which a renaming could be learned by heart.
        assert bench.findings(bench.rollouts[:2] * 16) == []
        for weight in (w.data for w in bench.model[0].parameters() if w.ndim == 2):
            scale = weight.abs().amax(1, keepdim=True) / 448
            weight.copy_((weight / scale).to(torch.float8_e4m3fn).float() * scale)
        report = bench.step(bench.rollouts)
        assert report.metrics()["moe/agreement"] < 0.9 and not bench.stop

    ranks.run(1, rank)
