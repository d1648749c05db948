"""What `shard` and `partition` share: placements, the rule of each op, and completion. Needs no torch."""
