"""`roundhouse doctor`, which says what is broken or slow.

`run` orders the checks. `gather/` does all I/O, `parse/` reads the output of other tools, and `judge/` turns
what was gathered into `findings`.
"""
