"""How results look. Text from files and paths is never taken for markup or escapes."""
