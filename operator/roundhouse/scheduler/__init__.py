"""Pure decisions about how many pods run, and who gets a pool's devices."""
