"""Pure functions that decide from a run's records whether the run has passed."""
