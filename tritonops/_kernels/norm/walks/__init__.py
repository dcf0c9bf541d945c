"""The kernels, by how they walk memory."""
