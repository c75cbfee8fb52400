"""`rlcore doctor --cluster` tries on a job's workers what would otherwise fail only once a long run has started."""
