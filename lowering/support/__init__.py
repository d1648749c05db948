"""What any program needs: users' files, plug-in loading, signals, and tables as data. Private; imports no torch."""
