import json

import numpy as np
import pytest
from click.testing import CliRunner

from megatron_moe_ext.cli import main
from megatron_moe_ext.replica_plan.estimate import Job, estimate
from megatron_moe_ext.stats.log import LogWriter
from tests.support.data import DATA

# Two layers of four experts. At EP 2 the first has all its tokens on one rank.
COUNTS = np.array([[[7, 0, 0, 0], [3, 3, 3, 3]]])
SMALL = dict(tokens_per_rank=1000, topk=1, micro_batches=2, expert_gflops=1000)


@pytest.fixture
def stats(tmp_path):
    path = tmp_path / "counts.json"
    path.write_text(json.dumps({"logical_count": COUNTS.tolist()}))
    return lambda *flags: CliRunner().invoke(main, ["stats", str(path), *map(str, flags)])


def test_a_case_small_enough_to_work_out():
    # The layers take 3 * 4000 and 3 * 2000. A replica saves 3 * 2000. Its transfer takes 1000, of
    # which attention hides 600 on the way out and all on the way back. A token takes 10 us.
    rows = estimate(COUNTS, 2, Job(10, near_link_mb_s=1000, **SMALL))
    assert [row.spare_slots for row in rows] == [1, 2, 4]
    for row in rows:
        assert row.share_saved == pytest.approx(5600 / 18000, rel=0.01)
        assert row.seconds_saved_per_step == pytest.approx(0.056, rel=0.01)
        assert (row.mb_sent_per_step, row.memory_mb_per_rank) == (20, 60 * row.spare_slots)


def test_layers_without_room_send_in_every_micro_batch_unless_stages_share_them():
    # Of 100 MB, transfers take 70 and one layer's kept replica 30. The other layer pays 400 on the
    # way out, and 800 for its weights and gradient in backward, to save 3000 in a micro-batch.
    counts, job = np.array([[[7, 0, 0, 0]] * 2]), SMALL | dict(near_link_mb_s=1000)
    [one], [two] = (
        estimate(counts, 2, Job(10, replica_memory_mb=100, pp_size=pp, **job)) for pp in (1, 2)
    )
    assert one.share_saved == pytest.approx((5600 + 2 * 1800) / 24000, rel=0.01)
    assert two.share_saved == pytest.approx(2 * 5600 / 24000, rel=0.01)
    assert two.seconds_saved_per_step == pytest.approx(0.056, rel=0.01)
    assert [(row.mb_sent_per_step, row.memory_mb_per_rank) for row in (one, two)] == [
        (80, 30),
        (40, 30),
    ]


def test_the_job_is_the_recorded_one_unless_a_flag_differs(tmp_path):
    sizes = dict(layers=[0, 1], num_model_layers=2, num_experts=4, ep_size=2)
    recorded = dict(topk=3, pp_size=2, replica_memory_mb=100)
    LogWriter(tmp_path, **sizes, **recorded).write(0, COUNTS[0], {}, np.ones(2), np.zeros(2))

    def assumed(path, *flags):
        result = CliRunner().invoke(main, ["stats", str(path), "--expert-mb=10", "--json", *flags])
        return json.loads(result.stdout)["modelled_savings"]["assumed"]

    assert assumed(tmp_path).items() >= recorded.items()
    assert assumed(tmp_path, "--topk=1")["topk"] == 1
    assert assumed(DATA / "statistics_v1")["topk"] == 2


def test_only_the_shares_of_busy_steps_matter_and_the_size_cancels():
    one = estimate(COUNTS, 2, Job(10, **SMALL))[0]
    many = np.concatenate([COUNTS * 0, COUNTS * 1e307, COUNTS * 0.25] * 9)
    assert estimate(many, 2, Job(10, **SMALL))[0] == one
    assert estimate(COUNTS, 2, Job(99, **SMALL))[0].share_saved == one.share_saved


def test_a_slow_link_pays_only_over_many_micro_batches():
    slow = SMALL | dict(far_link_mb_s=100, ranks_per_node=1)
    few, many = (estimate(COUNTS, 2, Job(10, **slow | dict(micro_batches=n)))[0] for n in (2, 64))
    assert (few.share_saved, few.mb_sent_per_step) == (0, 0)
    assert many.share_saved == pytest.approx((192_000 - 18_200) / 576_000, rel=0.01)


@pytest.mark.parametrize(("counts", "ranks"), [(COUNTS * 0, 2), (COUNTS, 1)])
def test_nothing_to_balance(counts, ranks):
    assert {row.share_saved for row in estimate(counts, ranks, Job(10, **SMALL))} == {0}


def test_the_command_adds_to_its_output(stats):
    flags = ("--ranks", 2, "--expert-mb", 88, "--topk", 2)
    printed = stats(*flags).stdout
    assert printed.startswith(stats("--ranks", 2).stdout)
    assert "modelled" in printed and "33.3%" in printed
    found = json.loads(stats(*flags, "--json").stdout)
    modelled = found.pop("modelled_savings")
    assert found == json.loads(stats("--ranks", 2, "--json").stdout)
    assert modelled["assumed"]["far_link_mb_s"] == 45000
    assert modelled["estimates"][0]["share_saved"] == pytest.approx(1 / 3, rel=0.01)


@pytest.mark.parametrize("name", Job.__dataclass_fields__)
@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "1e-30", "9" * 30])
def test_bad_numbers_are_named(stats, name, value):
    flag = f"--{name.replace('_', '-')}"
    result = stats("--ranks", 2, "--expert-mb", 88, "--topk", 2, flag, value)
    assert (result.exit_code, result.stdout) == (2, "")
    assert flag in result.stderr


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (("--expert-mb", 88), "Give --ranks"),
        (("--expert-mb", 88, "--ranks", 2), "Give --topk"),
        (("--far-link-mb-s", 10), "Give --expert-mb"),
    ],
)
def test_a_missing_flag_is_named_before_anything_is_written(stats, tmp_path, flags, remedy):
    result = stats(*flags, "--report", tmp_path / "r.html")
    assert result.exit_code == 2 and remedy in result.stderr
    assert not (tmp_path / "r.html").exists()
