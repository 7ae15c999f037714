# TP, expert TP and CP on packed sequences.
megatron:
  bf16: true
  add_bias_linear: false
  moe_grouped_gemm: true
  moe_token_dispatcher_type: alltoall
  expert_model_parallel_size: 2
  tensor_model_parallel_size: 2
  expert_tensor_parallel_size: 2
  context_parallel_size: 2
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1
plugin: {spare_experts_per_rank: 1}
