"""Questions about a program: memory, liveness, structure and sharding. Private; imports no torch."""
