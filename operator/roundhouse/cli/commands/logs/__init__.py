"""`roundhouse logs`: `selection` and `saved` decide which log to show, and `stream` prints or follows it."""
