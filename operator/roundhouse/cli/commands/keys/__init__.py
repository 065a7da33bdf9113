"""`roundhouse keys`: `fields` builds a key's Secret, `store` saves Secrets, and `listing` formats them."""
