# moe-ext train configs/train.yaml
# Inputs are relative to this file, and outputs to the working directory.
model: ../megatron_moe_ext/demo/qwen3moe_dense0
rollouts: ../megatron_moe_ext/demo/qwen3moe_dense0.bf16.jsonl
mode: r3  # r3 replays the engine's routes, r2 the trainer's own, and off replays nothing
steps: 4
lr: 1e-5
parallel: {ep: 2, packed: true}
plugin:
  spare_experts_per_rank: 1
  balance_for: tokens  # the demo model is too small for a replica to save time
  run_log_path: moe_log
  statistics_path: expert_statistic
