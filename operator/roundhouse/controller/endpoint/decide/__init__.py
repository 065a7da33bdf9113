"""Pure decisions about one endpoint: the objects that it should have, and its status."""
