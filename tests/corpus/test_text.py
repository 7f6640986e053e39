"""Small text files: a byte order mark is heeded, and nothing is guessed."""

import pytest

from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.text import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["", "très bien\r\n", "A\0 stray byte"])
def test_utf8_and_marked_text_is_read(text, encoding):
    assert decode_text(text.encode(encoding), "file") == text


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["très", "step \u2013 7"])
def test_any_other_is_refused_by_name(text, encoding):
    with pytest.raises(DamagedFileError, match=r"^latest .* save it as UTF-8"):
        decode_text(text.encode(encoding), "latest")
