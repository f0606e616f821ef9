"""What a worker writes to its standard output and error, from Python or from C."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

_SHOWN_CHARACTERS = 1200
_READ_BYTES = 1 << 16
_MAX_BYTES = 16 << 20
_FRAME = re.compile(r'  File "(.*)", line \d+ in ')
_OURS = str(Path(__file__).parents[1])


class Log:
    def __init__(self) -> None:
        descriptor, name = tempfile.mkstemp(prefix="opspec-", suffix=".log")
        self.path, self._file = Path(name), os.fdopen(descriptor, "r+b", buffering=0)

    def clear(self) -> None:
        if self._size():
            self._file.truncate(0)

    def limit(self) -> None:
        """Keep a backend that prints without end from filling the disk."""
        if self._size() > _MAX_BYTES:
            self.clear()

    def tail(self) -> str:
        self._file.seek(max(self._size() - _READ_BYTES, 0))
        lines, below_backend = [], False
        for line in self._file.read(_READ_BYTES).decode(errors="replace").splitlines():
            # In the stack of a crash only the backend's frames help its author, and they are first.
            frame = _FRAME.match(line)
            below_backend = frame is not None and (below_backend or frame[1].startswith(_OURS))
            if line.strip() and not below_backend and not line.startswith("Extension modules:"):
                lines.append(line)
        text = "\n".join(lines)
        return text if len(text) <= _SHOWN_CHARACTERS else f"[...] {text[-_SHOWN_CHARACTERS:]}"

    def close(self) -> None:
        self._file.close()
        with contextlib.suppress(OSError):  # on Windows, while a stray process has it open
            self.path.unlink()

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size
