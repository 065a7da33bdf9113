"""A compressed body is unpacked in bounded slices, however it is split."""

import gzip
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.gateway.body.compression import MAX_SLICE_BYTES, decompressor_for
from roundhouse.gateway.errors import GatewayError

PACKERS = [
    ("gzip", gzip.compress),
    ("GZIP", lambda data: gzip.compress(data[:5]) + gzip.compress(data[5:])),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data, wbits=-zlib.MAX_WBITS)),
]


def unpack(encoding, *chunks):
    decompressor = decompressor_for(encoding)
    slices = [piece for chunk in chunks for piece in decompressor.unpack(chunk)]
    decompressor.finish()
    return slices


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.sampled_from(PACKERS),
    st.binary(max_size=50),
    st.sampled_from([0, MAX_SLICE_BYTES, 2 * MAX_SLICE_BYTES + 1]),
    st.integers(0, 600),
)
def test_any_split_gives_the_body_in_bounded_slices(packer, start, size, cut):
    encoding, pack = packer
    data = start.ljust(size)
    packed = pack(data)
    slices = unpack(encoding, packed[:cut], packed[cut:])
    assert b"".join(slices) == data
    assert max(map(len, slices)) <= MAX_SLICE_BYTES


@pytest.mark.parametrize(
    "data", [b"not gzip", gzip.compress(b"{}")[:-1], gzip.compress(b"{}") + b"more"], ids=len
)
def test_a_corrupt_or_cut_body_is_refused(data):
    with pytest.raises(GatewayError, match="does not match its Content-Encoding"):
        unpack("gzip", data)


def test_other_encodings():
    assert decompressor_for("") is decompressor_for("identity") is None
    with pytest.raises(GatewayError, match="Use gzip or deflate"):
        decompressor_for("br")
