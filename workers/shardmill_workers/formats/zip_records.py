"""The fixed parts of the zip format (PKWARE's APPNOTE, section 4.3), as torch uses it."""

from struct import Struct

LOCAL, LOCAL_MAGIC = Struct("<4s5H3I2H"), b"PK\x03\x04"
CENTRAL, CENTRAL_MAGIC = Struct("<4s6H3I5H2I"), b"PK\x01\x02"
END64, END64_MAGIC = Struct("<4sQ2H2I4Q"), b"PK\x06\x06"
LOCATOR, LOCATOR_MAGIC = Struct("<4sIQI"), b"PK\x06\x07"
END, END_MAGIC = Struct("<4s4H2IH"), b"PK\x05\x06"
DESCRIPTOR_MAGIC = b"PK\x07\x08"

ENCRYPTED = 0x1
HAS_DESCRIPTOR = 0x8
WIDE = 0xFFFFFFFF
"""Stands in a 32-bit field whose value is in the zip64 extra field."""
ZIP64_EXTRA = 1
PADDING_EXTRA = b"FB"
ALIGNMENT = 64
