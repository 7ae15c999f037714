# The allgather dispatcher, on sequential experts and padded batches.
megatron:
  bf16: true
  moe_token_dispatcher_type: allgather
  expert_model_parallel_size: 2
packed: false
plugin: {spare_experts_per_rank: 1}
