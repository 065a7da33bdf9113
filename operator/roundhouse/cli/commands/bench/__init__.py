"""`roundhouse bench`: `measure` sends the requests, `report` sums them up, `text` and `page` show that."""
