"""Asks XLA and compares. The only reader of HLO."""
