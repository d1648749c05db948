"""A module or package per pass. Importing one imports no torch: that waits until `apply`."""
