"""`roundhouse logs`: `selection` decides which log to show, and `stream` prints or follows it."""
