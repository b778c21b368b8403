"""A fixed set of pages, shared by count. A free page keeps its content, and its key, until it is reused.

A page takes memory once it has been used, so a fresh one is taken only to keep a cached prefix.
"""

from collections import Counter, OrderedDict
from collections.abc import KeysView
from typing import NamedTuple

FAVOURITES_SHARE = 3 / 4  # of all the pages, that may outlast others which were used later


class Sighting(NamedTuple):
    """A page as another thread found it. Its content is the same for as long as this is."""

    page: int
    reuses: int


class PageAllocator:
    def __init__(self, size: int, prefix_pages: int | None = None) -> None:
        """Fresh pages are taken to keep up to `prefix_pages` free ones that hold prefixes."""
        self.used = 0  # the pages from here on are fresh
        self._size = size
        self._prefix_pages = prefix_pages
        self._holders: list[int] = []
        self._reuses: list[int] = []
        # Both are of used pages, and the next to be reused comes first.
        self._free: OrderedDict[int, None] = OrderedDict()
        self._free_favourites: OrderedDict[int, None] = OrderedDict()
        self._favourites: set[int] = set()
        self._set_aside: set[int] = set()  # by `shrink`, until the pages above them are free too
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._mark_by_page: dict[int, int] = {}
        self._marks: Counter[int] = Counter()

    @property
    def size(self) -> int:
        return self._size - len(self._set_aside)

    @property
    def free(self) -> int:
        return len(self._free) + len(self._free_favourites) + self._size - self.used

    @property
    def marks(self) -> KeysView[int]:
        return self._marks.keys()

    def resize(self, size: int) -> None:
        """Pages that have been used stay."""
        self._size = max(size, self.used)

    def shrink(self, size: int) -> range:
        """Forget the pages from there on, and give those that are fresh again. Held ones wait for later."""
        for page in [page for page in self._set_aside if page < size]:
            self._set_aside.remove(page)
            self.hold(page)
            self.release(page)
        for page in range(size, self.used):
            if not self._holders[page] and page not in self._set_aside:
                del self._queue_of(page)[page]
                self._forget(page)
                self._reuses[page] += 1
                self._set_aside.add(page)
        end = self.used
        while self.used - 1 in self._set_aside:
            self.used -= 1
            self._set_aside.remove(self.used)
        self.resize(min(self._size, size))
        return range(self.used, end)

    def allocate(self) -> int:
        if self._should_grow():
            page = self.used
            self.used += 1
            if page == len(self._holders):
                self._holders.append(0)
                self._reuses.append(0)
        else:
            page, _ = self._next_queue().popitem(last=False)
            self._forget(page)
            self._reuses[page] += 1  # after its key has gone, for the sake of `sight`
        self._holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._queue_of(page).pop(page, None)
        self._holders[page] += 1

    def release(self, page: int) -> None:
        assert self._holders[page] > 0, f"page {page} was released twice"
        self._holders[page] -= 1
        if self._holders[page] == 0:
            queue = self._queue_of(page)
            queue[page] = None
            queue.move_to_end(page, last=page in self._key_by_page)  # what nobody can find goes first

    def demote(self, key: bytes) -> None:
        """Make that page, if it is free and no favourite, the next to be reused."""
        if (page := self._page_by_key.get(key, -1)) in self._free:
            self._free.move_to_end(page, last=False)

    def favour(self, key: bytes) -> None:
        """Let that page, if it is still here, outlast the others."""
        if (page := self._page_by_key.get(key)) is not None:
            self.hold(page)
            self._favourites.add(page)
            self.release(page)

    def remember(self, page: int, key: bytes, mark: int | None = None) -> None:
        """Of two pages with the same content, the first is kept, unless it is free and may soon go."""
        if (first := self._page_by_key.get(key)) is not None:
            if self._holders[first]:
                return
            self.hold(first)
            self._forget(first)
            self.release(first)
        self._page_by_key[key] = page
        self._key_by_page[page] = key
        if mark is not None:
            self._mark_by_page[page] = mark
            self._marks[mark] += 1

    def find(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def sight(self, key: bytes) -> Sighting | None:
        """Any thread may call this, and `is_unchanged`."""
        if (page := self.find(key)) is None:
            return None
        sighting = Sighting(page, self._reuses[page])
        return sighting if self.find(key) == page else None

    def is_unchanged(self, sighting: Sighting) -> bool:
        return self._reuses[sighting.page] == sighting.reuses

    def _should_grow(self) -> bool:
        num_kept = len(self._free) + len(self._free_favourites)
        keeps_enough = self._prefix_pages is not None and num_kept > self._prefix_pages
        return self.used < self._size and not (self._has_blank() or keeps_enough)

    def _next_queue(self) -> OrderedDict[int, None]:
        has_too_many = len(self._free_favourites) > FAVOURITES_SHARE * self.used
        if not self._free or (has_too_many and not self._has_blank()):
            return self._free_favourites
        return self._free

    def _has_blank(self) -> bool:
        """A free page that nobody can find."""
        return bool(self._free) and next(iter(self._free)) not in self._key_by_page

    def _queue_of(self, page: int) -> OrderedDict[int, None]:
        return self._free_favourites if page in self._favourites else self._free

    def _forget(self, page: int) -> None:
        self._favourites.discard(page)
        if page in self._key_by_page:
            del self._page_by_key[self._key_by_page.pop(page)]
        if (mark := self._mark_by_page.pop(page, None)) is not None:
            self._marks[mark] -= 1
            if not self._marks[mark]:
                del self._marks[mark]
