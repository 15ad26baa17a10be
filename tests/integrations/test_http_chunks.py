"""Taking the framing off a chunked body, as the urllib3 hook does to hear it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch._formats.chunks import Chunks

LIKE_FRAMING = st.sampled_from([b"\r\n", b"1", b"1\r\nx", b"0\r\n\r\n", b"x\r", b"\n2\r\n"])
SIZES = st.integers(1, 60) | st.just(1000)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.binary(min_size=1, max_size=40) | LIKE_FRAMING), SIZES, st.booleans())
def test_any_split_gives_the_same_body(chunks, size, has_extensions):
    extension = b";name=1" if has_extensions else b""
    framed = b"".join(b"%x%b\r\n%b\r\n" % (len(each), extension, each) for each in chunks)
    framed += b"0\r\nChecksum: 1\r\n\r\n"
    reader = Chunks()
    pieces = [reader.unframe(framed[at : at + size]) for at in range(0, len(framed), size)]
    assert b"".join(pieces) == b"".join(chunks)
    assert reader.ended
