"""A heat is one contender running one row once. Here are their order and their figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from loadtest.race import RaceError
from loadtest.race.client import Reply
from loadtest.race.contenders import Launch, Programs, Running, can_run
from loadtest.race.processes import with_peak_memory
from loadtest.race.rows import Row


@dataclass(frozen=True)
class Heat:
    row: str
    contender: str
    round: int
    seconds: float  # until the last client had its last token
    first_token_seconds: float  # this and the next are medians over the clients
    between_tokens_seconds: float | None  # None for replies of one token
    cached_tokens: int
    peak_bytes: int


def schedule(
    programs: Programs, rows: Sequence[Row], contenders: Sequence[str], rounds: int
) -> Iterator[tuple[int, Launch, list[Row]]]:
    """Each start of a contender: its round, and the rows that it runs before it is stopped.

    A machine's speed drifts, so contenders take turns model by model, and a new one leads each round.
    """
    for round_number in range(rounds):
        lead = round_number % len(contenders)
        for model in dict.fromkeys(row.model for row in rows):
            starts: dict[Launch, list[Row]] = {}
            for contender in [*contenders[lead:], *contenders[:lead]]:
                for row in rows:
                    if row.model == model and can_run(contender, row):
                        starts.setdefault(programs.launch(contender, row), []).append(row)
            for launch, its_rows in starts.items():
                yield round_number, launch, its_rows


def run_heat(running: Running, contender: str, row: Row, round_number: int) -> Heat:
    warm_up = row.warm_up()
    running.complete(warm_up.prompts(round_number), warm_up.output)
    prompts = row.prompts(round_number)
    replies, peak_bytes = with_peak_memory(running.pid, lambda: running.complete(prompts, row.output))
    return score_heat(contender, row, round_number, replies, peak_bytes)


def score_heat(contender: str, row: Row, round_number: int, replies: list[Reply], peak_bytes: int) -> Heat:
    for reply in replies:
        if (reply.prompt_tokens, reply.output_tokens) != (row.prompt, row.output):
            raise RaceError(
                f"{row.name} asks for {row.prompt} + {row.output} tokens, "
                f"but a reply has {reply.prompt_tokens} + {reply.output_tokens}"
            )
    # Counted by tokens, not by chunks, since a chunk may hold several.
    streaming = median(reply.last_token - reply.first_token for reply in replies)
    return Heat(
        row=row.name,
        contender=contender,
        round=round_number,
        seconds=max(reply.last_token for reply in replies),
        first_token_seconds=median(reply.first_token for reply in replies),
        between_tokens_seconds=streaming / (row.output - 1) if row.output > 1 else None,
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        peak_bytes=peak_bytes,
    )
