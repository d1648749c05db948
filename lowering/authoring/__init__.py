"""What users call before they export: sharding markers, vision towers and grids."""
