"""From the bytes of an image file to the 8-bit pixels that a model sees.

Each format's reader gives a `Picture`: the values as the file stores them, and what it says about showing them.
`levels.py` turns those into 8 bits, by the file's own word or by the user's public `Reading`, never by other images.
"""

from .convert import Converted, Trait, content_hash, convert, decode_square, decode_whole, encode_png
from .levels import Reading

__all__ = ["Converted", "Reading", "Trait", "content_hash", "convert", "decode_square", "decode_whole", "encode_png"]
