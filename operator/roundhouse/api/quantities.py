"""Amounts of memory and of devices, as Kubernetes writes them."""

import math
from decimal import Decimal

KIB = 2**10
MIB = 2**20
GIB = 2**30


def quantity_value(quantity: int | str) -> int:
    """Return a quantity such as `4Gi` or `1k` as a whole number, rounded up as Kubernetes does."""
    if str(quantity).isdecimal():
        return int(quantity)
    # Importing the Kubernetes client takes a second, which most commands need not spend.
    from kubernetes.utils import parse_quantity

    amount: Decimal = parse_quantity(quantity)
    return math.ceil(amount)


def format_quantity(size: int) -> str:
    """Return a number of bytes for a message, in a form that a spec accepts too, such as `1.5Gi`."""
    for unit, suffix in ((GIB, "Gi"), (MIB, "Mi"), (KIB, "Ki")):
        if size >= unit:
            return f"{size / unit:.2f}".rstrip("0").rstrip(".") + suffix
    return str(size)
