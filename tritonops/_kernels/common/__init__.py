"""What kernels of all kinds share."""
