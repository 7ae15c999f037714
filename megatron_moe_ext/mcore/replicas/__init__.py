"""Replicas of hot experts in spare slots.

For each micro-batch `balancer` has `plan` choose them. `pool` gives them memory and has `transfer`
send their weights, `dispatch` sends them tokens, and `run` computes them. Their gradients go home
through `pool` and `transfer`. At `attach`, `exactness` picks the layers and `costs` prices them.
"""
