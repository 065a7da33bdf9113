"""`roundhouse render`."""
