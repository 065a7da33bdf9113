"""Pure functions that parse the output of other tools."""
