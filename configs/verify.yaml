# A job for `moe-ext verify`. Whatever is left out is small, and EP takes all the ranks.
megatron: # keys of TransformerConfig and of DistributedDataParallelConfig
  bf16: true
  gated_linear_unit: true
  activation_func: silu
  add_bias_linear: false
  normalization: RMSNorm
  moe_token_dispatcher_type: alltoall
  moe_grouped_gemm: true
  moe_router_dtype: fp32
  recompute_granularity: full
  recompute_method: uniform
  recompute_num_layers: 1
  use_distributed_optimizer: true
  grad_reduce_in_fp32: true
  overlap_grad_reduce: true
  overlap_param_gather: true
plugin:
  spare_experts_per_rank: 1
