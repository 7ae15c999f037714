# DeepEP.
megatron:
  bf16: true
  add_bias_linear: false
  moe_grouped_gemm: true
  moe_token_dispatcher_type: flex
  expert_model_parallel_size: 2
  moe_router_dtype: fp32
  moe_flex_dispatcher_backend: deepep
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1
  use_distributed_optimizer: true
  grad_reduce_in_fp32: true
  overlap_grad_reduce: true
  overlap_param_gather: true
plugin: {spare_experts_per_rank: 1}
