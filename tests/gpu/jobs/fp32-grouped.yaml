# Transformer Engine's grouped experts in fp32, with biases.
megatron:
  transformer_impl: transformer_engine
  moe_grouped_gemm: true
  moe_token_dispatcher_type: alltoall
  expert_model_parallel_size: 2
packed: false
plugin: {spare_experts_per_rank: 1}
