"""Fused operations, each beside its PyTorch reference. Nothing here needs more than torch, NumPy and Triton.

It lies inside the package because Hugging Face owns the top-level name `kernels`.
"""
