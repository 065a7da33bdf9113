"""One module or folder for each subcommand.

In a folder, `command.py` declares the flags and the help. It imports the rest only when the subcommand runs,
so that `--help` is quick and a pod loads no more than its own subcommand needs.
"""
