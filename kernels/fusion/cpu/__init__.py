"""Fused kernels for `cpu`, as LLVM IR on explicit vectors."""
