"""`model.json` to the IR and back. What no pass touched is written as it was read."""
