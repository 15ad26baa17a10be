"""What counts as progress on a terminal."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch._formats.redraws import Redraws

ANIMATIONS = {
    "ascii spinner": lambda n: f"\r\x1b[2K{'|/-+'[n % 4]} Thinking ({n}s)",
    "braille in colour": lambda n: f"\x1b[G\x1b[3{n % 7}m{'⠋⠙⠹⠸'[n % 4]}\x1b[0mWork {n / 10}s",
    "minutes": lambda n: f"\r{'·✢✳✻'[n % 4]} Busy… ({n // 6}m {n % 6}0s · 52 tokens)",
    "clock": lambda n: f" 40%|████▏     | 4/10 [00:{n:02}<01:{n:02}]\r",
    "backspace": lambda n: "\b" + "|/-\\"[n % 4],
    "dots": lambda n: f"\r{' ' * 20}\rWaiting{'.' * (n % 4):3}",
    "spinner after an ellipsis": lambda n: f"\rThinking…{'⠋⠙⠹⠸'[n % 4]}",
    "several lines": lambda n: f"\x1b[2K\x1b[1A\x1b[2K\x1b[1A\x1b[G{'◐◓'[n % 2]} One\nTwo {n}s\n",
    "named places": lambda n: f"\x1b[1;1HTitle\x1b[5;1HStep 2\x1b[5;40H{n} sec",
    "saved place": lambda n: f"\x1b8\x1b7Fetching\n{n}ms\n",
    "window title": lambda n: f"\x1b]0;frame {n}\x07",
}
PROGRESS = {
    "counter": lambda n: f"\r{'|/-+'[n % 4]} Thinking ({n}s, {n} tokens)",
    "percentage": lambda n: f"\b\b\b{n:2}%",
    "bar": lambda n: f"\r[{'=' * n:30}]",
    "bar of dashes": lambda n: f"\r[{'-' * (n + 2):40}]",
    "bar of blocks": lambda n: f"\r|{'█' * (n // 4)}{' ▎▌▊'[n % 4]}|",
    "bytes": lambda n: f"\r{n}M in 3s",
    "counter that starts again": lambda n: f"\r{n % 3}/3",
    "one of several lines": lambda n: f"\x1b[2AOne\nTwo {n} steps\n",
    "same new line": lambda n: "ok 1s\r\n",
    "dots on a new line": lambda n: ".",
}


def judged(frame):
    """Each frame but the first few, which draw something new."""
    redraws = Redraws()
    return [redraws.feed(frame(n)) for n in range(30)][3:]


@pytest.mark.parametrize("name", ANIMATIONS)
def test_a_spinner_and_a_time_are_not_progress(name):
    assert not any(judged(ANIMATIONS[name]))


@pytest.mark.parametrize("name", PROGRESS)
def test_what_really_moves_is_progress(name):
    assert all(judged(PROGRESS[name]))


def test_an_answer_that_streams_over_an_erased_spinner_is_progress():
    redraws = Redraws()
    redraws.feed("| Thinking\r/ Thinking\r\x1b[KThe answer, at long last, is")
    assert redraws.feed(" this")


PIECES = ["\r", "\n", "\b", "\x1b", "[", "]", "\x07", "A", "H", "2", ";", "s", "|", " ", "7", "8"]
TEXTS = st.lists(st.sampled_from([*PIECES, "\x1b[", "x" * 20, "1" * 70, "y" * 1100])).map("".join)


@given(st.lists(st.lists(TEXTS, max_size=4), max_size=6))
def test_any_split_gives_the_same_answer(writes):
    whole, split = Redraws(), Redraws()
    for parts in writes:
        assert whole.feed("".join(parts)) == bool(sum(map(split.feed, parts)))


@pytest.mark.parametrize("flood", ["x" * 99, "\x1b]" + "x" * 99, "\x1b[1;{}Hcell"])
def test_memory_does_not_grow_with_the_output(flood):
    redraws = Redraws()
    tracemalloc.start()
    try:
        for n in range(5000):
            redraws.feed(flood.format(n))
        assert tracemalloc.get_traced_memory()[0] < 300_000
    finally:
        tracemalloc.stop()
