"""The `roundhouse` command: `main` registers the subcommands, and each is in `commands/`."""
