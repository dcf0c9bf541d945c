"""What a node of an FX graph is, what it reads and writes, and how to put others in its place."""
