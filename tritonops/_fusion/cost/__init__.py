"""A model of what Inductor makes of a graph, with and without our ops, and the choice that follows from it."""
