"""What `roundhouse bench` does: send requests, sum them up, and report."""
