"""The scheduler and the cache's manager, driven by a make-believe model that checks every page it reads."""

from collections import Counter
from dataclasses import dataclass, field

from gemma_engine.cache.group import NO_PAGE
from gemma_engine.cache.layout import CacheLayout, GroupLayout, pages_for
from gemma_engine.cache.manager import CacheManager
from gemma_engine.core.scheduler import Scheduler
from gemma_engine.core.sequence import Sequence, SequenceGroup
from gemma_engine.kernels.layout import PAGE_TOKENS, STEP_SNAPSHOTS
from gemma_engine.types import EngineOptions, KeyValueSpec, SequenceId, StateSpec


def next_token(tokens):
    return sum(tokens) % 3


def window_pages(window, step_tokens):
    return pages_for(window - 1 + step_tokens) + 1


@dataclass
class Client:
    """One request. As under guidance, it gets a token once each of its sequences has given an output."""

    prompts: list
    new_tokens: int
    reply: list = field(default_factory=list)
    scored: set = field(default_factory=set)  # the branches that have an output for the coming token
    cached_tokens: dict = field(default_factory=dict)  # by branch

    def known(self, branch):
        return (*self.prompts[branch], *self.reply)

    def read(self, branch, tokens):
        """Takes the output that follows these tokens."""
        if tokens == self.known(branch):
            self.scored.add(branch)
        if len(self.scored) == len(self.prompts):
            self.reply.append(next_token(self.known(0)))
            self.scored.clear()


class Simulation:
    """A place in the cache holds the hash of the tokens up to it, as real keys and states depend on those."""

    def __init__(
        self, global_pages=64, windows=None, state_slots=None, step_tokens=32, max_batch=8, pacer=None
    ):
        """`windows` gives the pages of a further cache group for each window."""
        sizes = {None: global_pages} | (windows or {})
        groups = [GroupLayout(KeyValueSpec(1, 32, window), 1, pages) for window, pages in sizes.items()]
        if state_slots:
            groups.append(GroupLayout(StateSpec(1), 1, state_slots))
        self.layout = CacheLayout(global_pages * PAGE_TOKENS, tuple(groups))
        self.step_tokens = step_tokens
        self.cache = CacheManager(self.layout, EngineOptions(step_tokens=step_tokens))
        self.scheduler = Scheduler(self.cache, max_batch, step_tokens, pacer)
        self.clients = {}
        self.contents = [{} for _ in groups]
        self.num_steps = 0
        self.num_computed = Counter()  # known tokens, by request: drafts are spare rows

    def add(self, prompt, new_tokens, priority=0, flex=False, negative=None, owner="", **fields):
        id = str(len(self.clients))
        prompts = [prompt, negative] if negative else [prompt]
        self.clients[id] = Client(prompts, new_tokens)
        sequences = tuple(
            Sequence(SequenceId(id, branch), tokens, **{"output_from": len(tokens) - 1} | fields)
            for branch, tokens in enumerate(prompts)
        )
        self.scheduler.add(SequenceGroup(sequences, priority, flex, owner))
        return id

    @property
    def live(self):
        return [group.id for group in (*self.scheduler.running, *self.scheduler.waiting)]

    def cached_tokens(self, id):
        return self.clients[id].cached_tokens[0]

    def step(self, guesses=()):
        """Gives each chunk's request and length."""
        self.num_steps += 1
        plan = self.scheduler.schedule(self._drafts(guesses))
        assert plan or not self.live
        assert sum(len(chunk.tokens) for chunk in plan) <= self.step_tokens
        self.run(plan)
        return [(chunk.sequence.request, len(chunk.tokens)) for chunk in plan]

    def run(self, plan):
        served = {chunk.sequence.request: self.clients[chunk.sequence.request] for chunk in plan}
        lengths = {id: len(client.reply) for id, client in served.items()}
        for chunk in plan:
            self._compute(chunk)
        self.scheduler.update(plan, {id: client.reply[lengths[id] :] for id, client in served.items()})
        for id, client in served.items():
            if len(client.reply) >= client.new_tokens:
                self.scheduler.remove(id)

    def finish(self):
        while self.live:
            self.step()
        assert self.cache.free_pages == self.cache.pages

    def _drafts(self, guesses):
        """As the engine shares out spare rows."""
        if not self.cache.can_rewind:
            return {}
        drafts = {}
        for group in self.scheduler.running:
            client = self.clients[group.id]
            spare_rows = self.step_tokens // len(self.live) - 1
            limit = min(spare_rows, client.new_tokens - len(client.reply) - 1)
            if group.is_decoding and len(group.sequences) == 1 and limit > 0:
                drafts[group.sequences[0].id] = guesses[:limit]
        return drafts

    def _compute(self, chunk):
        id, branch = chunk.sequence
        client = self.clients[id]
        known = client.known(branch)
        tokens = (*known[: chunk.start], *chunk.tokens)
        self.num_computed[id] += min(chunk.end, len(known)) - chunk.start
        client.cached_tokens.setdefault(branch, chunk.start)
        for contents, table, group in zip(self.contents, chunk.page_tables, self.layout.groups, strict=True):
            if isinstance(group.spec, StateSpec):
                self._recur(contents, table, tokens, chunk.start)
            else:
                self._attend(contents, table, tokens, chunk.start, group.spec.window)
        for position in chunk.outputs:
            client.read(branch, tokens[: position + 1])

    def _attend(self, contents, table, tokens, start, window):
        if window:
            assert sum(page != NO_PAGE for page in table) <= window_pages(window, self.step_tokens)
        for position in range(max(0, start - window + 1) if window else 0, len(tokens)):
            page = table[position // PAGE_TOKENS]
            assert page != NO_PAGE
            place = page, position % PAGE_TOKENS
            if position >= start:
                contents[place] = hash(tokens[: position + 1])
            assert contents[place] == hash(tokens[: position + 1])

    def _recur(self, contents, table, tokens, start):
        source, own, length, *snapshots = table
        assert length == start
        assert (hash(()) if source == NO_PAGE else contents[source]) == hash(tokens[:start])
        contents[own] = hash(tokens)
        for number in range(STEP_SNAPSHOTS):
            length, slot = snapshots[2 * number : 2 * number + 2]
            if slot != NO_PAGE:
                assert start < length <= len(tokens)
                contents[slot] = hash(tokens[:length])
