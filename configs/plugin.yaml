# For apply_patches("configs/plugin.yaml"), or MOE_EXT_CONFIG=configs/plugin.yaml.
spare_experts_per_rank: 1
run_log_path: moe_log
statistics_path: expert_statistic  # for TensorRT-LLM's tools
statistics_steps: 100-200
placement:  # for the inference engine
  num_ranks: 8
  num_slots: 136  # 128 experts and one more slot per rank
  path: expert_statistic/placement.json
  format: sglang
