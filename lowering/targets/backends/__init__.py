"""Each back end's own converter and runtime, which work in a child process.

The parent imports `formats`, `handover`, `messages` and `session`, and never a back end. The child is `child`, with
the one module that has its back end's name.
"""
