"""What each key may use, and what it is using. Keys of one name share an account."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from deployments.router.errors import RateLimitError

NEWS_LIFE_S = 3.0  # routers repeat theirs every second, so one that has said nothing for longer is gone


@dataclass(frozen=True)
class Key:
    """All but its secret. None sets no limit."""

    name: str
    models: frozenset[str] | None = None
    max_requests: int | None = None  # at once
    tokens_per_minute: int | None = None
    admin: bool = False  # it may see everyone's requests, and cancel them


class Use(NamedTuple):
    """What one router tells the others of an account."""

    requests: int  # under way
    tokens: int  # since it last told them


class Account:
    """Tokens are a debt, which drains at the key's rate. A request may start while it is under a minute's.

    A reply's length is not known beforehand, and a reply is never cut short. So the debt can pass the limit,
    and the key then waits for so much longer.
    """

    def __init__(self, key: Key, clock: Callable[[], float]) -> None:
        self.key = key
        self.requests = 0
        self._clock = clock
        self._debt = 0.0
        self._drained_at = clock()
        self._untold_tokens = 0
        self._elsewhere: dict[str, tuple[int, float]] = {}  # requests by router, and when it told of them

    def check_requests(self) -> None:
        if (most := self.key.max_requests) and self.requests + self._requests_elsewhere() >= most:
            message = f"the key {self.key.name!r} has its limit of {most:,} requests under way: wait for one"
            raise RateLimitError(message)

    def check_tokens(self) -> None:
        self._drain()
        if (most := self.key.tokens_per_minute) and self._debt >= most:
            seconds = math.floor(60 * (self._debt - most) / most) + 1
            message = f"the key {self.key.name!r} is past its limit of {most:,} tokens a minute"
            raise RateLimitError(f"{message}: try again in {seconds} s", seconds)

    def charge(self, tokens: int) -> None:
        """A negative number corrects an estimate."""
        self._add_debt(tokens)
        self._untold_tokens += tokens

    def tell(self) -> Use:
        use = Use(self.requests, self._untold_tokens)
        self._untold_tokens = 0
        return use

    def hear(self, router_id: str, use: Use) -> None:
        self._elsewhere[router_id] = use.requests, self._clock()
        self._add_debt(use.tokens)

    def _add_debt(self, tokens: int) -> None:
        if self.key.tokens_per_minute:
            self._drain()
            self._debt = max(0, self._debt + tokens)

    def _drain(self) -> None:
        now = self._clock()
        self._debt = max(0, self._debt - (now - self._drained_at) * (self.key.tokens_per_minute or 0) / 60)
        self._drained_at = now

    def _requests_elsewhere(self) -> int:
        oldest = self._clock() - NEWS_LIFE_S
        self._elsewhere = {id: news for id, news in self._elsewhere.items() if news[1] > oldest}
        return sum(requests for requests, _ in self._elsewhere.values())


class Accounts:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._accounts: dict[str, Account] = {}

    def of(self, key: Key) -> Account:
        """With the limits that the key has now."""
        if key.name not in self._accounts:
            self._accounts[key.name] = Account(key, self._clock)
        account = self._accounts[key.name]
        account.key = key
        return account

    def tell(self) -> dict[Key, Use]:
        """For the other routers, since a limit holds for the whole service."""
        uses = {account.key: account.tell() for account in self._accounts.values()}
        return {key: use for key, use in uses.items() if key.max_requests or key.tokens_per_minute}

    def hear(self, router_id: str, uses: Mapping[Key, Use]) -> None:
        for key, use in uses.items():
            if use.requests or use.tokens:
                self.of(key).hear(router_id, use)
            elif account := self._accounts.get(key.name):
                # A router learns of new limits from the key's requests, so an idle one's may be old.
                account.hear(router_id, use)
