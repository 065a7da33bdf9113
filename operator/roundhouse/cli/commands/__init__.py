"""One module or folder for each subcommand."""
