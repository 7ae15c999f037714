"""One module for each trainer. Importing it puts the plugin into that trainer.

None of them imports torch, Megatron or its trainer: most of a job's processes never train.
"""
