# With FP8, Megatron recomputes through Transformer Engine's own checkpoint.
megatron:
  bf16: true
  add_bias_linear: false
  moe_grouped_gemm: true
  moe_token_dispatcher_type: alltoall
  expert_model_parallel_size: 2
  fp8: e4m3
  fp8_recipe: blockwise
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1
plugin: {spare_experts_per_rank: 1}
