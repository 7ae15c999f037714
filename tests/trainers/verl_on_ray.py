"""A driver that runs R3 in verl's workers on a real Ray, and itself loads nothing into them.

Its arguments are a folder, and the job's `env_vars` as JSON. The folder holds the pickled setup and
reference, and gets what the workers logged.
"""

import json
import pickle
import sys
from pathlib import Path

import ray


@ray.remote
class Rank:
    def train(self, rank, folder):
        from tests.support import oracle, training  # which choose the CPU before verl loads

        # isort: split
        import torch.distributed as dist

        from tests.trainers import verl_on_cpu as trainer

        setup, wanted = pickle.loads((folder / "reference").read_bytes())
        store = dist.FileStore(str(folder / "store"), 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        actor, data = trainer.worker(setup, folder, "R3"), trainer.batch(training.samples(setup))
        loss = trainer.score(actor.compute_log_prob, data)
        logged = trainer.update(actor, data)
        oracle.assert_equal(wanted, loss, actor.actor.engine.gradients, setup)
        return {key: float(value) for key, value in logged.items()}


if __name__ == "__main__":
    folder, variables = Path(sys.argv[1]), json.loads(sys.argv[2])
    sizes = dict(num_cpus=2, num_gpus=0, object_store_memory=10**8)
    ray.init("local", include_dashboard=False, runtime_env={"env_vars": variables}, **sizes)
    workers = [Rank.remote() for _ in range(2)]
    logged, _ = ray.get([worker.train.remote(rank, folder) for rank, worker in enumerate(workers)])
    (folder / "logged").write_text(json.dumps(logged))
