"""Devices, the mesh, axis rules, compiler options, and the processes of a cluster."""
