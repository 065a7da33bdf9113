"""Pure functions that turn what was gathered into findings."""
