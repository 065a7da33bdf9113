"""The CustomResourceDefinitions."""

import json

from roundhouse.api.crd import definitions


def test_the_crd_is_small_and_defaults_nothing_that_env_can_set():
    text = json.dumps(definitions())
    assert len(text) < 64 * 1024  # client-side apply records at most 256 KiB
    assert text.count('"default":') == 2
