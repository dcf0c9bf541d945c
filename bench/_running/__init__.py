"""Runs the cases, with a GPU or without one."""
