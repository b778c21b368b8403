"""llama-server's settings: those it races with, and those that `--tune` tries against them."""

from dataclasses import dataclass, replace

from loadtest.race.rows import Row


@dataclass(frozen=True)
class Settings:
    flash_attention: bool = True
    micro_batch: int = 512
    unified_cache: bool = False
    slots: int | None = None  # default: one for each client
    full_window_cache: bool = False  # without it, a prefix longer than Gemma's window is not reused

    def flags(self, row: Row, threads: int) -> list[str]:
        slots = self.slots or row.clients
        slot_context = ((row.prompt + row.output) // 256 + 1) * 256
        return [
            *("--threads", str(threads), "--threads-http", str(row.clients + 2)),
            *("--parallel", str(slots), "--ctx-size", str(slots * slot_context)),
            *("--flash-attn", "on" if self.flash_attention else "off"),
            *("--ubatch-size", str(self.micro_batch)),
            "--kv-unified" if self.unified_cache else "--no-kv-unified",
            *(["--swa-full"] if self.full_window_cache else []),
            # No prompt returns after it has left its slot, so saving copies of the cache only costs time.
            *("--cache-ram", "0", "--ctx-checkpoints", "0"),
            *("--samplers", "top_k;top_p;temperature", "--no-ui", "--offline"),
        ]


# Rows not named here race with the defaults above.
BEST = {
    # Slots do not share a prefix: eight compute it eight times, whereas one serves the clients in turn
    # and computes it once.
    "shared-prefix": Settings(slots=1, full_window_cache=True),
}


def best_settings(row: Row) -> Settings:
    return BEST.get(row.name, Settings())


def candidate_settings(row: Row) -> list[Settings]:
    """The row's present settings, then each change of one thing that could matter to it."""
    best = best_settings(row)
    candidates = [best, replace(best, flash_attention=not best.flash_attention)]
    if row.clients * row.prompt > 128:
        candidates += [replace(best, micro_batch=size) for size in (128, 512, 2048)]
    if row.shared:
        candidates += [replace(best, slots=slots) for slots in (1, 2, None)]
    elif row.clients > 1:
        candidates.append(replace(best, unified_cache=not best.unified_cache))
    return list(dict.fromkeys(candidates))
