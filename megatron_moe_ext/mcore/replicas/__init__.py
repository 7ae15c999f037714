"""Replicas of hot experts in spare slots: planning, dispatching, running and sending them."""
