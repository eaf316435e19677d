"""Meshes, tensors, layouts and their notations."""
