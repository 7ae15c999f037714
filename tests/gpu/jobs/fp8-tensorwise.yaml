# Its scales see every token, so padding keeps the router's own top-k.
megatron:
  bf16: true
  add_bias_linear: false
  moe_grouped_gemm: true
  moe_token_dispatcher_type: alltoall
  expert_model_parallel_size: 2
  fp8: hybrid
  fp8_recipe: tensorwise
plugin: {spare_experts_per_rank: 1}
