"""Runs `roundhouse` with some module constants replaced, so that a test need not wait out a real timeout.

Usage: python with_constants.py '{"roundhouse.module.NAME": 0.1}' gateway --listen ...
"""

import importlib
import json
import sys

from roundhouse.cli.main import main

if __name__ == "__main__":
    for path, value in json.loads(sys.argv.pop(1)).items():
        module_name, _, name = path.rpartition(".")
        module = importlib.import_module(module_name)
        assert hasattr(module, name), f"there is no constant {path}"
        setattr(module, name, value)
    main()
