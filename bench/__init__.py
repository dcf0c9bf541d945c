"""The `tritonops-bench` command.

Each part imports only those after it: `_models`, `_running`, `_reporting`, `_judging`, `_cases`, `_results`.
"""
