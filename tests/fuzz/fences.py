"""Memory between two pages that may not be touched, so that a stray read is a crash."""

import ctypes
import mmap
from functools import lru_cache

import numpy as np

PAGE = mmap.PAGESIZE
_NO_ACCESS = 0
_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@lru_cache(maxsize=256)
def _pages(owner, count):
    memory = np.frombuffer(mmap.mmap(-1, (count + 2) * PAGE, mmap.MAP_PRIVATE), np.uint8)
    for fence in (memory[:PAGE], memory[-PAGE:]):
        if _mprotect(fence.ctypes.data, PAGE, _NO_ACCESS):
            raise OSError(ctypes.get_errno(), "cannot protect a page")
    return memory[PAGE:-PAGE]


class Fenced:
    """Bytes that touch the first fence or the last. A guard band lies between them and the other.

    All start as `poison`. Buffers that are in use together need different owners.
    """

    def __init__(self, owner, nbytes, poison, at_end):
        pages = _pages(owner, -(-nbytes // PAGE))
        pages[:] = self._poison = poison
        cut = len(pages) - nbytes if at_end else nbytes
        first, last = pages[:cut], pages[cut:]
        self._band, self.bytes = (first, last) if at_end else (last, first)

    def holding(self, array):
        view = self.bytes.view(array.dtype).reshape(array.shape)
        view[...] = array
        return view

    @property
    def is_intact(self):
        return bool((self._band == self._poison).all())
