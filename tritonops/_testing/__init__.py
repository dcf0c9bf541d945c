"""Stand-ins for a GPU. Only tests and tools import these."""
