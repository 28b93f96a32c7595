"""Fused kernels for GPU devices, as CUDA C++."""
