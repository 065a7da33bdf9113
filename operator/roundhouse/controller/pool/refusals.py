"""Describes the API server's refusal of one of a pool's writes."""

from roundhouse.diagnosis.findings import sanitize_message
from roundhouse.kube.client import ApiError


def describe_refusal(action: str, error: ApiError) -> str:
    """Return the message for a failed write. `action` is a verb and its object, such as "change pod a"."""
    return f"the operator may not {action}, and retries: {sanitize_message(str(error))}"
