"""Turns the bytes of a file that a person saved into text."""


def decode_text(data: bytes) -> str:
    """The text in UTF-8, UTF-16 or Windows-1252, without a byte-order mark."""
    from charset_normalizer import from_bytes  # a rerun with nothing to do should not pay for this import

    return str(from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best() or "")
