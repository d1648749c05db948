"""The zip container, and bytes that stay on disk. Private; imports no torch."""
