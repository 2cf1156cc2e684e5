"""Names as text: class names as folder names, and the spellings of numbers, splits and absent values."""

import re
import unicodedata
from collections.abc import Iterable
from urllib.parse import unquote

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "val", "validation", "validate"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What R, pandas, databases and spreadsheets write for a value that they do not have.
_UNKNOWN = ("", "na", "nan", "n/a", "<na>", "null", "\\n", "#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!")
_INVISIBLE = re.compile(r"[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_WHOLE_NUMBER = re.compile(r"(?:\+|(-))?(\d+)(?:\.0*|,00?)?")
_UNSAFE = re.compile(r"[^\w .,()-]|^[ ._-]|[ .]\Z")
# The same, except for the signs of a joint class, as in `benign; site=A`.
_UNSAFE_OR_KEY = re.compile(rf"(?P<key>(?:^(?!_)|; )\w+=)|{_UNSAFE.pattern}")


def composed(text: str) -> str:
    """One spelling for accents, which macOS stores as separate characters."""
    return unicodedata.normalize("NFC", text)


def folded(text: str) -> str:
    """The same for labels that differ only in letter case, in the width of letters or by a full stop."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def tidied(text: str) -> str:
    """A cell as it looks: without invisible characters, and with one plain space for any run of spaces."""
    return " ".join(_INVISIBLE.sub("", text).split())


def folder_name(name: str) -> str:
    """A class name as one harmless, visible path component, percent-encoded where needed."""
    return _UNSAFE_OR_KEY.sub(lambda match: match["key"] or _percent_encoded(match), name)


def _percent_encoded(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode(errors="replace"))


def class_name(folder: str) -> str:
    """Undo `folder_name`. Folders that it cannot have written, such as `100%`, keep their name."""
    folder = composed(folder)
    decoded = unquote(folder)
    return decoded if folder in (folder_name(decoded), _UNSAFE.sub(_percent_encoded, decoded)) else folder


def in_order(labels: Iterable[str]) -> list[str]:
    """The distinct labels: whole numbers by value, then the rest by code point."""
    return sorted(set(labels), key=lambda label: (0, len(label), label) if label.isdecimal() else (1, 0, label))


def number_text(text: str) -> str:
    """One spelling of a whole number: `1.0`, `1,0`, `+1` and a full-width `１` are `1`. Other text is left as it is."""
    match = _WHOLE_NUMBER.fullmatch(unicodedata.normalize("NFKC", text).replace("−", "-"))
    return text if match is None else (match[1] or "") + "".join(str(int(digit)) for digit in match[2])


def is_unknown(text: str) -> bool:
    return unicodedata.normalize("NFKC", text).strip().casefold() in _UNKNOWN


def split_key(text: str) -> str:
    """`train`, `valid` or `test` for any of their spellings, and any other name in lower case."""
    key = folded(number_text(tidied(text)))
    return SPLIT_NAMES.get(key, key)


def split_named_in(path: str) -> str | None:
    """The split that a word of a path names, as in `data/train_images`. The last such word counts."""
    named = [SPLIT_NAMES[word] for word in re.split(r"[^a-z]+", path.lower()) if word in SPLIT_NAMES]
    return named[-1] if named else None
