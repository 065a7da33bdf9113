from hypothesis import given
from hypothesis import strategies as st

from roundhouse.settings.environment import escape, expand


@given(st.text(alphabet="$()A", max_size=12))
def test_escaped_text_survives_the_kubelet(text):
    assert expand(escape(text), {"A": "other"}) == text
