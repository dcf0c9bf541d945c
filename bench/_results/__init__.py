"""The format of results.json, and how runs are merged."""
