"""Kernels that walk windows."""
