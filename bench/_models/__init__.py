"""`tritonops-bench models`."""
