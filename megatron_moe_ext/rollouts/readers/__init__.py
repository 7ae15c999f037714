"""Rollouts from what each engine returns."""
