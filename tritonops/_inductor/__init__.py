"""Makes Inductor launch our kernels itself, as it does its own."""
