"""The experts' matmuls, from the mesh (`exchange`) down to one device's tiles (`grouped`)."""
