"""The steps that all walks share: addressing, prologue and epilogue, and statistics."""
