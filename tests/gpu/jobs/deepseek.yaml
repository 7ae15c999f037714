# DeepSeek-V3's layers, with the fused kernels.
megatron:
  bf16: true
  gated_linear_unit: true
  activation_func: silu
  add_bias_linear: false
  normalization: RMSNorm
  moe_token_dispatcher_type: alltoall
  moe_grouped_gemm: true
  moe_router_dtype: fp32
  expert_model_parallel_size: 2
  multi_latent_attention: true
  qk_layernorm: true
  mtp_num_layers: 1
  num_moe_experts: 16
  moe_router_topk: 4
  moe_router_score_function: sigmoid
  moe_router_enable_expert_bias: true
  moe_router_num_groups: 4
  moe_router_group_topk: 2
  moe_router_load_balancing_type: seq_aux_loss
  moe_aux_loss_coeff: 0.001
  moe_shared_expert_intermediate_size: 128
  moe_shared_expert_overlap: true
  moe_router_fusion: true
  moe_permute_fusion: true
  gradient_accumulation_fusion: true
  recompute_granularity: selective
  recompute_modules:
  - moe_act
  - layernorm
packed: false
plugin: {spare_experts_per_rank: 1}
