"""Taking the framing off a chunked body, as the urllib3 layer does to hear it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.integrations.http._http_client import Chunks


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.binary(min_size=1, max_size=40)), st.integers(1, 60), st.booleans())
def test_any_split_gives_the_same_body(chunks, size, has_extensions):
    extension = b";name=1" if has_extensions else b""
    framed = b"".join(b"%x%b\r\n%b\r\n" % (len(each), extension, each) for each in chunks)
    framed += b"0\r\nChecksum: 1\r\n\r\n"
    reader = Chunks()
    pieces = [reader.unframe(framed[at : at + size]) for at in range(0, len(framed), size)]
    assert b"".join(pieces) == b"".join(chunks)
    assert reader.ended
