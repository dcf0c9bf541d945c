"""`tritonops.enable`: puts code that knows nothing of us on the kernels, in the whole process."""
