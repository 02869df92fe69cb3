"""Drives ranks of real NCCL, as processes that share one GPU."""
