"""Plain values that every layer shares: views, windows, schedules, targets and activations."""
