"""The work of `roundhouse import`: makes an InferenceEndpoint of each TGI server that a file starts.

`formats` detects the file's format and calls its reader. Every reader produces `Server`s, which `endpoint`
converts. Nothing is executed, and no secret in the file may reach the output or a message.
"""
