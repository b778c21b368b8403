"""The least that an engine must read and compute for a row, to set against what the machine can do."""

from dataclasses import dataclass

from gemma_engine.types import ModelConfig
from loadtest.race.rows import Row

CACHE_BYTES = 2  # for each element of a key or value


@dataclass(frozen=True)
class Work:
    bytes: float
    multiply_adds: float


def least_work(config: ModelConfig, row: Row, screened_head: bool) -> Work:
    """With all clients in one batch, a shared prefix computed once, and no speculation."""
    end = row.prompt + row.output - 1  # the last token is drawn but never read
    tokens = row.shared + row.clients * (end - row.shared)
    draws = row.clients * row.output
    head_weights = config.width * config.vocab_size
    multiply_adds = draws * head_weights
    layer_weights = 0
    cache_bytes = 0
    for layer, spec in enumerate(config.layers):
        query_width = spec.heads * spec.head_dim
        kv_width = 2 * spec.kv_heads * spec.head_dim
        kv_weights = config.width * kv_width * {"own": 2, "tied": 1, "shared": 0}[spec.kv] // 2
        other_weights = config.width * (
            2 * query_width + 3 * spec.ffn_width + 3 * (spec.per_layer_width or 0)
        )
        if net := spec.recurrence:  # its state is read and written at every step
            weights = config.width * (net.channels + 2 * net.value_heads * net.value_dim + 3 * spec.ffn_width)
            multiply_adds += tokens * (weights + 3 * net.state)
            layer_weights += weights
            cache_bytes += row.clients * (row.output - 1) * 8 * net.state
            continue
        if experts := spec.experts:  # a step reads those that any client chose, here at random
            one = 3 * config.width * experts.width
            chosen = experts.count * (1 - (1 - experts.chosen / experts.count) ** row.clients)
            other_weights += experts.chosen * one + experts.count * config.width
            layer_weights += round(chosen - experts.chosen) * one
        reach = spec.window or end
        if layer < config.last_writer:
            queries = tokens
            pairs = _keys_seen(0, row.shared, reach) + row.clients * _keys_seen(row.shared, end, reach)
        else:  # past the last keys and values, a layer matters only where a token is drawn
            queries = draws
            pairs = row.clients * _keys_seen(row.prompt - 1, end, reach)
        multiply_adds += tokens * kv_weights + queries * other_weights + pairs * 2 * query_width
        layer_weights += kv_weights + other_weights
        for position in range(row.prompt, end):
            seen = min(position + 1, reach)
            own = min(position + 1 - row.shared, seen)
            cache_bytes += (seen - own + row.clients * own) * kv_width * CACHE_BYTES

    model = row.weights
    layer_bytes = layer_weights * model.layer_bytes
    head_bytes = head_weights * (model.screened_head_bytes if screened_head else model.head_bytes)
    # One pass over the weights for the prompts and the first token, and one for each token after it.
    return Work(row.output * (layer_bytes + head_bytes) + cache_bytes, multiply_adds)


def _keys_seen(start: int, end: int, reach: int) -> int:
    """By the queries at these positions, together."""
    return sum(min(position + 1, reach) for position in range(start, end))
