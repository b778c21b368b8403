"""A fixed set of pages, shared by count. A free page keeps its content, and its key, until it is reused."""

from collections import OrderedDict


class PageAllocator:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._free = OrderedDict.fromkeys(range(size))  # the next to be reused comes first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._free.pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        assert self._holders[page] > 0, f"page {page} was released twice"
        self._holders[page] -= 1
        if self._holders[page] == 0:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._key_by_page)  # what nobody can find goes first

    def remember(self, page: int, key: bytes) -> None:
        """Of two sequences that computed the same page, the first one's is kept."""
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)
