"""A whole RL loop on a live vLLM, to copy and change.

examples/live/run.sh torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
    examples/live/loop.py http://127.0.0.1:8417 30
"""

import json
import sys
import warnings
from pathlib import Path

import torch.distributed as dist
from task import reward

import megatron_moe_ext as ext
from megatron_moe_ext.launcher import VLLM, Policy, advantages

warnings.filterwarnings("ignore", module="megatron\\.|torch")  # notes on optional GPU libraries
url, steps = sys.argv[1], int(sys.argv[2])
model = Path(ext.__file__).parent / "demo" / "qwen3moe_dense0"
prompts = list(map(json.loads, Path(__file__).with_name("prompts.jsonl").read_text().splitlines()))

policy = Policy(model, parallel={"ep": 2}, lr=3e-4, micro_batch_size=16)
engine = VLLM(url, policy)
for step in range(policy.resume("checkpoints"), steps):
    rollouts = engine.generate(prompts[step % 8 :: 8], reward, n=8, max_tokens=12, seed=step)
    old = policy.score(rollouts, "r3")
    mismatch = policy.check(old)
    policy.train(old, advantages(rollouts))
    policy.save("checkpoints")
    if dist.get_rank() == 0:
        mean = sum(rollout.reward for rollout in rollouts) / len(rollouts)
        print(f"step {step}  reward {mean:.3f}  k3 {mismatch['k3_kl']:.1e}")
policy.export("trained")
policy.close()
dist.destroy_process_group()
