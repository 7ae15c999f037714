"""Routing replay, expert statistics and load balancing for Megatron-Core."""
