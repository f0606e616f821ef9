"""Text that came from a user or a backend, made safe to show."""

import re

# Control characters, which drive terminals and are illegal in XML, and direction overrides.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def plain(text: object) -> str:
    """`text` with every control character but newline and tab spelled out."""
    return _UNSAFE.sub(lambda match: ascii(match.group())[1:-1], str(text))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
