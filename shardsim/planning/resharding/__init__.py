"""How a tensor gets from one layout to another, as XLA's partitioner does it."""
