# examples/live/run.sh starts a vLLM server, runs this config and stops the server again.
# Inputs are relative to this file, and outputs to the working directory.
model: ../megatron_moe_ext/demo/qwen3moe_dense0
engine: {url: "http://127.0.0.1:8417"}
prompts: ../examples/live/prompts.jsonl
reward: ../examples/live/task.py:reward
prompts_per_step: 4
samples_per_prompt: 8
max_tokens: 24
mode: r3
steps: 30
lr: 3e-4
dtype: bf16
micro_batch_size: 16
parallel: {ep: 2}
checkpoint_path: live_run/checkpoints  # run again to resume
plugin:
  spare_experts_per_rank: 1
  balance_for: tokens  # the demo model is too small for a replica to save time
  run_log_path: live_run/log
  placement: {num_ranks: 2, num_slots: 18, path: live_run/placement.json}
