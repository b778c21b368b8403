"""A fixed set of pages, shared by count. A free page keeps its content, and its key, until it is reused.

A page takes memory once it has been used, so a fresh one is taken only to spare a cached prefix.
"""

from collections import OrderedDict


class PageAllocator:
    def __init__(self, size: int, prefix_pages: int) -> None:
        """Up to `prefix_pages` free pages that hold prefixes are spared."""
        self.size = size
        self.used = 0  # the pages from here on are fresh
        self._prefix_pages = prefix_pages
        self._holders = [0] * size
        self._free: OrderedDict[int, None] = OrderedDict()  # of those used; the next to be reused comes first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free) + self.size - self.used

    def allocate(self) -> int:
        only_prefixes = not self._free or next(iter(self._free)) in self._key_by_page
        if only_prefixes and len(self._free) <= self._prefix_pages and self.used < self.size:
            page = self.used
            self.used += 1
        else:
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

    def demote(self, key: bytes) -> None:
        """Make that page, if it is free and still here, the next to be reused."""
        if (page := self._page_by_key.get(key, -1)) in self._free:
            self._free.move_to_end(page, last=False)

    def remember(self, page: int, key: bytes) -> None:
        """Of two sequences that computed the same page, the first one's is kept."""
        if self._page_by_key.setdefault(key, page) == page:
            self._key_by_page[page] = key

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)
