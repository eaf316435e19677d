"""What a plan costs: memory, time on a chip, and the troubles that waste either."""
