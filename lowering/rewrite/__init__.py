"""The one way to change a graph: the editor, the driver, rules and patterns, and folding. Private."""
