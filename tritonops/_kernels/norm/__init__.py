"""Kernels that reduce to statistics and apply them."""
