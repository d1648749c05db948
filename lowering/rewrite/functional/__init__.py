"""Make a program functional: inline its regions, expose its aliases, and remove its writes."""
