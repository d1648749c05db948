"""What each back end takes, as data, and how to convert for it and run it. Reading a target needs no torch."""
