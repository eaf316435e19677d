"""Which layout each value gets, as Shardy decides it."""
