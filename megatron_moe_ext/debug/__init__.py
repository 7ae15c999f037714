"""Tensor dumps and their comparison. Needs torch, and no Megatron."""
