import pytest

from roundhouse.api.quantities import MAX_QUANTITY, quantity_value


@pytest.mark.parametrize(
    ("quantity", "value"),
    [
        (2, 2),
        ("1.5Ki", 1536),
        ("100m", 1),
        ("1e3", 1000),
        ("1e-999999", 1),
        ("1e9999", MAX_QUANTITY),
        ("-1e9999", -MAX_QUANTITY),
        pytest.param("9" * 5000, MAX_QUANTITY, id="5000 digits"),
    ],
)
def test_a_quantity_is_rounded_up_and_capped(quantity, value):
    assert quantity_value(quantity) == value


@pytest.mark.parametrize("quantity", ["", "many", "1ki", "NaN", "Infinity", "1e999999E", None, []])
def test_what_is_no_quantity_is_a_value_error(quantity):
    with pytest.raises(ValueError, match=r"quantity|number|suffix"):
        quantity_value(quantity)
