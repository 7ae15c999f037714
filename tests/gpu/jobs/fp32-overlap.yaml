# The tightest tolerance. At EP=4 a rank both sends an expert and holds a replica.
megatron:
  transformer_impl: local
  moe_token_dispatcher_type: alltoall
  expert_model_parallel_size: 4
  use_distributed_optimizer: true
  grad_reduce_in_fp32: true
  overlap_grad_reduce: true
  overlap_param_gather: true
plugin: {spare_experts_per_rank: 1}
