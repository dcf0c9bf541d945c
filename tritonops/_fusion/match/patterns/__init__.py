"""One file for each family of patterns. `search` imports them all, so a new one needs no entry anywhere."""
