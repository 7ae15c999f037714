"""The launcher's jobs on test ranks, which start much faster than torchrun's."""

from tests.support import data, ranks

# isort: split
import pytest
import yaml

from megatron_moe_ext import MoeExtError
from megatron_moe_ext.launcher import compare, train
from megatron_moe_ext.launcher.settings import Job, TrainJob

LAYOUTS = yaml.safe_load((data.ROOT / "configs" / "layouts.yaml").read_text())


def replay_job(model, kind, **settings):
    rollouts = [data.rollouts_file(model, kind)]
    return Job(**{"model": data.MODELS[model], "rollouts": rollouts, **settings})


def train_job(**settings):
    model = "qwen3moe_dense0"
    inputs = {"model": data.MODELS[model], "rollouts": [data.rollouts_file(model, "bf16")]}
    return TrainJob(**inputs | settings)


def run(*jobs, gpu=False):
    """For each job, its `replay` result or its list of steps. The jobs share one layout."""
    layout = jobs[0].parallel
    return ranks.run(layout.ranks or layout.min_ranks, _run_all, jobs, gpu=gpu)[0]


def refusal(job):
    """The error that ends a job on one rank before its first step."""

    def fail():
        with pytest.raises(MoeExtError) as caught:
            train.run(job, lambda event, **_: event != "step" or pytest.fail("It took a step."))
        return str(caught.value)

    return ranks.run(1, fail)[0]


def _run_all(jobs):
    return [_run(job) for job in jobs]


def _run(job):
    events = {"step": [], "replay": [], "progress": [], "note": []}
    trains = isinstance(job, TrainJob)
    (train if trains else compare).run(job, lambda event, **fields: events[event].append(fields))
    return events["step"] if trains else next(iter(events["replay"]), None)
