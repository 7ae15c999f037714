# One micro-batch's all-to-all beside another's layers.
megatron:
  bf16: true
  add_bias_linear: false
  moe_grouped_gemm: true
  moe_token_dispatcher_type: alltoall
  expert_model_parallel_size: 2
  overlap_moe_expert_parallel_comm: true
plugin: {spare_experts_per_rank: 1}
