"""`moe-ext verify` on each file in jobs/. Ranks may share a GPU, except under DeepEP."""

import importlib.metadata

from tests.support import data, ranks, verifying

# isort: split
import pytest

from megatron_moe_ext.settings import load_settings
from megatron_moe_ext.verify.job import Job, ranks_needed

JOBS = sorted((data.ROOT / "tests" / "gpu" / "jobs").glob("*.yaml"))


@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.stem)
def test_a_job_passes_as_it_is_written(path, tmp_path):
    settings = load_settings(Job, path).megatron
    world = ranks_needed(settings)
    if settings.get("transformer_impl") != "local" and not ranks.HAS_TE:
        pytest.skip("needs Transformer Engine")
    has_deep_ep = any(importlib.metadata.distributions(name="deep_ep"))
    if "moe_flex_dispatcher_backend" in settings and (world > ranks.GPUS or not has_deep_ep):
        pytest.skip("needs DeepEP, and a GPU for each rank")
    result = verifying.passes(world, tmp_path, path, gpu=True)
    assert result["not_covered"] == {}
    assert result["timing"]["steps"]["balanced"]["peak_mb"] > 0
