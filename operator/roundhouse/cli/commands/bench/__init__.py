"""`roundhouse bench`, which times models.

`measure` sends the requests, `report` sums up the results, and `text` and `page` format the report.
"""
