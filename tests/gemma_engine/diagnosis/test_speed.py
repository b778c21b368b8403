import re

import pytest

from gemma_engine.diagnosis.speed import Sharing, Speed, best_sharing, sharings
from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.packing.layout import plan_layout
from serve_app.cli import main

# One thread takes 4 s over a typical prompt and 1 s over a step. Four take half of that.
SPEEDS = [Speed(1, 10, 100, 128, 2, 16), Speed(4, 20, 400, 256, 4, 32)]


@pytest.mark.parametrize(
    ("step_bytes", "most_replicas", "expected"),
    [
        (1, 9, Sharing(4, 1, 4 / (4 + 8))),
        (10, 9, Sharing(4, 1, 4 / (4 + 16))),  # four replicas then take 2 s to read their weights
        (1, 3, Sharing(3, 1, 3 / (4 + 8))),
        (1, 2, Sharing(1, 4, 1 / (2 + 4))),  # a tie, and each client is twice as fast
    ],
)
def test_the_best_sharing_by_hand(step_bytes, most_replicas, expected):
    assert best_sharing(sharings(SPEEDS, step_bytes, most_replicas)) == pytest.approx(expected)


def test_a_step_reads_the_screen_in_place_of_the_head():
    layers, head = 100_270_080, 262_144 * 640  # Gemma 3 270M's published shapes
    layout = plan_layout(open_checkpoint("random:270m"), "q8")
    assert layout.layer_weights == {"q8": layers}
    assert layout.step_bytes("embedding") == pytest.approx(layers * 34 / 32 + head * 18 / 32, rel=0.002)


def test_the_command_times_each_thread_count_and_gives_flags(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("serve_app.cli.bench.usable_cores", lambda: 2)
    assert main(["bench", "--model", str(tiny_model("qwen3")), "--precision", "q8"]) == 0
    out = capsys.readouterr().out
    assert re.findall(r"^ +(\d+) .*\|.*%$", out, re.MULTILINE) == ["1", "2"]
    assert out.endswith(("--replicas 2 --threads 1\n", "--replicas 1 --threads 2\n"))
