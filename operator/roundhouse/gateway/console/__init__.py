"""The web console: one page and its static files.

The files hold no data and need no key. The page fetches its data from the gateway with the user's key.
"""
