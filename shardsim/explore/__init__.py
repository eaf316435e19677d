"""Compares the ways to lay out one program."""
