"""A small trainer on the plugin's public API: Hugging Face checkpoints, packing and GRPO."""
