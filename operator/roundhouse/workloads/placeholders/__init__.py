"""The pods that hold a pool's shared devices, and those that check its nodes."""
