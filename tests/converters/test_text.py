import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from converters.errors import EngineryError
from converters.text import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
@example("€5\n")
@example("# coding: cp1252\nnaïve → ≤")
def test_unicode_is_never_taken_for_another_encoding(encoding, text):
    assert decode_text(text.encode(encoding), "a.txt") == text


@pytest.mark.parametrize("text", ["café", "×\n", "€5\n", "a.jpg 1\n" * 900 + "Größe.jpg 2"], ids=range(4))
def test_windows_1252_is_read(text):
    assert decode_text(text.encode("cp1252"), "a.txt") == text


def test_bytes_that_are_no_text_name_their_file_but_leave_a_log_readable():
    data = b"start \x81\x90\xff\n[E] Out of memory\n"
    with pytest.raises(EngineryError, match=r"a\.txt is not text"):
        decode_text(data, "a.txt")
    assert decode_text(data, "a.log", stray_bytes=True).endswith("\n[E] Out of memory\n")
