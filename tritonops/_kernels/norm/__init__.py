"""Kernels that reduce to statistics and apply them. The files here choose a walk for each kind of problem."""
