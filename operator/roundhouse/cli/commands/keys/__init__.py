"""`roundhouse keys`: `fields` says what a key's Secret holds, `store` keeps it, `listing` shows it."""
