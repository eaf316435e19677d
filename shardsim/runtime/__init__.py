"""Devices, padding, and the one executor that runs plans under `shard_map`."""
