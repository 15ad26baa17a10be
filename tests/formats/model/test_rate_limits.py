import pytest

from stallwatch._formats.model import retry_after

NOW = 784111777.0  # Sun, 06 Nov 1994 08:49:37 GMT


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "30"}, 30),
        ({"retry-after": " 0.5 "}, 0.5),
        ({"retry-after": "0"}, 0),
        ({"retry-after-ms": "1500", "retry-after": "2"}, 1.5),
        ({"retry-after-ms": "soon", "retry-after": "2"}, 2),
        ({"retry-after": "Sun, 06 Nov 1994 08:50:37 GMT"}, 60),
        ({"retry-after": "Sunday, 06-Nov-94 08:50:37 GMT"}, 60),
        ({"retry-after": "Sun Nov  6 08:50:37 1994"}, 60),
        ({"retry-after": "Sun, 06 Nov 1994 08:00:00 GMT"}, 0),
    ],
)
def test_a_refusal_gives_the_wait_that_it_asks_for(headers, seconds):
    assert retry_after(429, headers.get, NOW) == seconds
    assert retry_after(503, headers.get, NOW) == seconds


@pytest.mark.parametrize("status", [200, 301, 500])
def test_no_other_status_asks_for_a_wait(status):
    assert retry_after(status, {"retry-after": "30"}.get, NOW) is None


def test_a_header_that_is_missing_or_unusable_asks_for_no_wait():
    huge = "9" * 400
    dates = [f"Sun, 06 Nov {huge} 08:50:37 GMT", f"Sun, {huge} Nov 1994 08:50:37 GMT"]
    for value in [None, "", " ", "soon", "-1", "nan", "inf", huge, ", , , , ,", *dates]:
        headers = {"retry-after": value, "retry-after-ms": value}
        assert retry_after(429, headers.get, NOW) is None, value
