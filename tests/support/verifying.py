"""`moe-ext verify` on test ranks, which start much faster than torchrun's."""

import json
import os
import sys

from tests.support import ranks

# isort: split
import torch.distributed as dist

from megatron_moe_ext.cli import main


def _rank(folder, arguments, before):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(dist.get_world_size()))
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / f"{name}{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
        setattr(sys, name, os.fdopen(number, "w", buffering=1, closefd=False))
    if before:
        before()
    return main(["verify", *map(str, arguments)], standalone_mode=False) or 0


def run(world, folder, job, *options, before=None, gpu=False):
    """The first rank's exit code, stdout and stderr. Each rank first calls `before`."""
    if isinstance(job, dict):
        (folder / "job.json").write_text(json.dumps(job))
        job = folder / "job.json"
    code = ranks.run(world, _rank, folder, [job, *options], before, gpu=gpu, timeout=400)[0]
    return code, (folder / "stdout0").read_text(), (folder / "stderr0").read_text()


def passes(world, folder, job, *options, **more):
    """What `--json` prints, for a job that must pass with its replicas compared."""
    code, out, err = run(world, folder, job, "--json", *options, **more)
    assert code == 0, out + err
    result = json.loads(out)
    assert result["passed"]
    assert {"replay", "planted fault", "balancing"} <= {row["name"] for row in result["checks"]}
    return result
