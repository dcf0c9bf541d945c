"""Every private name of torch or Triton that the library uses, and why. tests/compat tries each."""
