"""The inference engines. Each one turns `Settings` into the command of a container.

An engine is one module or folder here that defines `ENGINE`, an `Engine`. Its file name is its name in
`spec.engine`. To add an engine, write that module and run `make generate`. The other modules hold the
types and helpers that engines share.
"""
