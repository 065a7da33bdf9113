import pytest

from roundhouse.fetch.errors import FetchError
from roundhouse.fetch.origin import SourceFile


@pytest.mark.parametrize("name", ["", ".", "/etc/m", "../m", "a/../../m", "a\0"])
def test_a_listed_name_stays_inside_its_folder(name):
    with pytest.raises(FetchError, match="no path inside it"):
        SourceFile(name, 1, open)
