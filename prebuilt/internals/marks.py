"""Lets a script's process recognise the buffers that it saved itself.

A script that loads its own pickle counts on the copy to share the original's buffers, as it does alone. So each buffer
is saved with a mark, and takes no ticket in the one process that knows that mark. A random mark was rejected, since
equal compiles must give equal bytes. It is a digest of who saved the buffer and, to tell it from one in an earlier
build of the same rule, of the data and the code of its JIT.
"""

import contextlib
import hashlib
import types
from collections.abc import Callable, Mapping
from typing import Any

from prebuilt.errors import Misfit
from prebuilt.internals import buffers, jits, relying
from prebuilt.internals.buffer_numbers import number_of
from prebuilt.internals.patching import Patches


class Marks:
    def __init__(self, saver: Callable[[], str], memory: Mapping[Any, Any], patches: Patches) -> None:
        """`memory` maps each node that has a buffer to that buffer."""
        self.known = types.SimpleNamespace()  # each mark of this process is an attribute, whose value is the ticket 0
        self._saver, self._memory = saver, memory
        self._of_jit: dict[int | None, str] = {}  # the digest of the JIT that was last saved, by its buffers' numbers
        if capture_class := jits.capture_class():
            patches.wrap(capture_class, "__reduce_ex__", self._enter_jit)

    def _enter_jit(self, reduce: Any, capture: Any, protocol: int) -> Any:
        with contextlib.suppress(Misfit), relying():
            graph = jits.graph(types.SimpleNamespace(captured=capture))
            held = [uop for uop in jits.nodes(graph) if number_of(uop) is not None]
            code = [uop.arg for uop in graph.toposort() if isinstance(uop.arg, bytes)]
            digest = hashlib.sha256(b"".join([*map(self._digest, held), *code])).hexdigest()
            self._of_jit = dict.fromkeys(map(number_of, held), digest)
        return reduce(capture, protocol)

    def _digest(self, uop: Any) -> bytes:
        digest = hashlib.sha256(str(number_of(uop)).encode())
        with contextlib.suppress(Misfit), relying((Exception,)):
            if uop in self._memory and self._memory[uop].is_allocated():
                digest.update(buffers.read(self._memory[uop]))
        return digest.digest()

    def of(self, uop: Any) -> str:
        """The mark for a buffer that is being saved."""
        whole = self._of_jit.get(number_of(uop)) or self._digest(uop)
        mark = hashlib.sha256(ascii((self._saver(), whole)).encode()).hexdigest()[:20]
        setattr(self.known, mark, 0)
        return mark
