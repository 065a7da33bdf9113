"""What the scheduler tells others: the pool's status and conditions, and why members wait."""
