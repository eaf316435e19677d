"""Three stages: propagation gives layouts, partitioning says how each op computes, resharding
gives the collectives."""
