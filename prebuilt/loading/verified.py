"""Reads a large file in little memory, and hands on only bytes that its digest covers.

The file is read once for its digest, and the hash's state is noted after each block. A block that is read again must
lead from one noted state to the next, so a file that changes after it was hashed is refused.
"""

import hashlib
import io
import os
from typing import BinaryIO

from prebuilt.errors import PrebuiltError

_BLOCK_BYTES = 8 << 20


class VerifiedFile(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._position = file, 0
        self._size = file.seek(0, os.SEEK_END)
        self._states = [hashlib.sha256()]
        self._index, self._block = -1, b""
        for index in range(-(-self._size // _BLOCK_BYTES)):
            self._states.append(self._state_after(index))
            self._index = index
        self.digest = self._states[-1].hexdigest()

    def _state_after(self, index: int) -> "hashlib._Hash":
        """Read a block into `_block`, and return the hash's state after it. The caller must check that state."""
        self._index, self._block = -1, b""
        self._file.seek(index * _BLOCK_BYTES)
        self._block = self._file.read(min(_BLOCK_BYTES, self._size - index * _BLOCK_BYTES))
        state = self._states[index].copy()
        state.update(self._block)
        return state

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: bytearray | memoryview) -> int:  # type: ignore[override]
        if self._position >= self._size:
            return 0
        index, start = divmod(self._position, _BLOCK_BYTES)
        if index != self._index:
            if self._state_after(index).digest() != self._states[index + 1].digest():
                raise FileChanged("it changed while it was loaded", "load it again")
            self._index = index
        part = memoryview(self._block)[start : start + len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)


class FileChanged(PrebuiltError):
    pass
