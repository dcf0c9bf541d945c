"""Decides which matches are taken: by a rule that reads the graph, or by a race on the user's GPU."""
