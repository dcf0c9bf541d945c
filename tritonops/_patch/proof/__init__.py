"""Shows that a `forward` of a module's own computes a formula, and notes what that rests on."""
