"""The types between what a user writes and what an engine is started with.

Each option, variable or flag becomes a `SettingInput` (inputs.py). The winning inputs fill in one `Settings`
value (values.py), which an engine's module translates into a `Command` (command.py).
`workloads/launch/configure.py` runs these steps.

To add an option:

1. Add the field to `Options` in api/endpoint.py. Its default must be None, and its docstring is its manual.
2. Add a field of the same name to `Settings` in values.py. Nothing else is needed to read it.
3. In each engine's `translate`, pass it on with `command.option(...)`, or say why the engine cannot with
   `command.unsupported(...)`.
4. If TGI has a variable for it, add that to tgi/variables.py.
5. Give it a sample value in `SAMPLE_OPTIONS` (hack/generate.py), and run `make generate`.
6. Add it to the tables in tests/unit/engines/test_option_notes.py, which fails until you do.
"""
