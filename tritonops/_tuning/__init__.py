"""Measuring configurations, and the workload files that say which calls to measure."""
