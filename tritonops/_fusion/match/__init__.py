"""Finds the groups of nodes that one op could replace. Each file in `patterns` adds a family of them."""
