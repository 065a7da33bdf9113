"""How an endpoint asks its pool for devices, and how it gets the result."""
