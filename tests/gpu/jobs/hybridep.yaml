# HybridEP, with a multiple of 4 slots in its NVLink domain.
megatron:
  bf16: true
  add_bias_linear: false
  moe_grouped_gemm: true
  moe_token_dispatcher_type: flex
  expert_model_parallel_size: 2
  moe_router_dtype: fp32
  moe_flex_dispatcher_backend: hybridep
plugin: {spare_experts_per_rank: 2}
