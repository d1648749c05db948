"""The program as typed objects with use-def links. Private; imports no torch."""
