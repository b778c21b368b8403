import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gemma_engine.types import LayerSpec, ModelConfig, Rope
from loadtest.race import RaceError
from loadtest.race.client import Reply, read_reply
from loadtest.race.contenders import IN_PROCESS, LLAMA, OPENVINO, OURS, Launch, Programs, started
from loadtest.race.heats import Heat, schedule, score_heat
from loadtest.race.in_process import generate_together
from loadtest.race.limits import Work, least_work
from loadtest.race.llama import Settings, best_settings, candidate_settings
from loadtest.race.plot import plot
from loadtest.race.processes import end_tree, tree_memory
from loadtest.race.report import Machine, markdown, summarise
from loadtest.race.rows import Q4_270M, Q8_270M, ROWS, SAMPLING, Row, select_rows
from tests.fake_engine import FakeEngine

# A layer has 32 * 64 = 2,048 key and value weights and 32 * (2 * 64 + 3 * 96) = 13,312 others.
GLOBAL = LayerSpec(heads=2, kv_heads=1, head_dim=32, ffn_width=96, query_scale=1, rope=Rope(1e4))
CONFIG = ModelConfig("gemma3", 100, width=32, context=64, layers=(replace(GLOBAL, window=3), GLOBAL))
ROW = Row("small", Q8_270M, clients=2, shared=2, own=2, output=2, target=2.0, openvino_target=1.2)


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def test_prompts_share_their_prefix_and_nothing_else():
    row = ROWS["shared-prefix"]
    prompts = row.prompts(0)
    assert [len(prompt) for prompt in prompts] == [1056] * 8
    assert len({tuple(prompt[:1024]) for prompt in prompts}) == 1
    assert len({prompt[1024] for prompt in prompts}) == 8
    assert prompts == row.prompts(0)
    others = [row.prompts(1), row.warm_up().prompts(0), ROWS["batch"].prompts(0)]
    assert all(other[0][0] == 2 and other[0][1] != prompts[0][1] for other in others)


def test_rows_are_chosen_by_name_or_group():
    names = [row.name for row in select_rows(["length-2048", "decode", "lengths"])]
    assert names == ["length-2048", "decode", "length-512", "length-8192", "length-16384"]


def test_every_llama_slot_holds_a_whole_request():
    for row in ROWS.values():
        assert candidate_settings(row)[0] == best_settings(row)
        for settings in candidate_settings(row):
            flags = settings.flags(row, threads=2)
            context, slots = (int(flags[flags.index(flag) + 1]) for flag in ("--ctx-size", "--parallel"))
            assert context // slots > row.prompt + row.output
    assert "--swa-full" not in Settings().flags(ROW, threads=2)


def test_contenders_take_turns_and_share_starts():
    programs = Programs(("llama",), ("ours",), Path("models"), threads=2)
    rows = select_rows(["decode", "1b-decode", "batch"])
    starts = [
        (number, launch.contender, [row.name for row in its_rows])
        for number, launch, its_rows in schedule(programs, rows, [LLAMA, OURS], rounds=2)
    ]
    assert starts[:6] == [
        (0, LLAMA, ["decode"]),
        (0, LLAMA, ["batch"]),
        (0, OURS, ["decode", "batch"]),
        (0, LLAMA, ["1b-decode"]),
        (0, OURS, ["1b-decode"]),
        (1, OURS, ["decode", "batch"]),
    ]
    assert len(starts) == 10


def test_a_peer_runs_only_the_rows_that_it_has_a_model_for():
    programs = Programs(("llama",), ("ours",), Path("models"), threads=2)
    rows = select_rows(["bf16-batch", "int8-batch"])
    starts = schedule(programs, rows, [LLAMA, OPENVINO, OURS], rounds=1)
    assert [(launch.contender, row.name) for _, launch, (row,) in starts] == [
        (LLAMA, "bf16-batch"),
        (OPENVINO, "int8-batch"),
        (OURS, "bf16-batch"),
        (OURS, "int8-batch"),
    ]


def test_a_stream_is_timed_by_its_tokens():
    token = event(choices=[{"text": "a"}], usage=None)
    usage = {"prompt_tokens": 4, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 2}}
    arrivals = [
        (0.5, b": ping\n\n" + event(choices=[{"text": ""}]) + token[:9]),
        (1.0, token[9:]),
        (2.0, token + event(choices=[{"text": "", "finish_reason": "length"}])),
        (2.5, event(choices=[], usage=usage) + b"data: [DONE]\n\n"),
    ]
    assert read_reply(arrivals) == Reply(1.0, 2.0, prompt_tokens=4, output_tokens=3, cached_tokens=2)
    with pytest.raises(RaceError, match="without"):
        read_reply(arrivals[:3])
    with pytest.raises(RaceError, match="lost"):
        read_reply([(1.0, token + event(error={"message": "lost"}))])


def test_a_heat_is_scored_only_if_the_work_was_done():
    row = replace(ROW, output=5)
    replies = [Reply(1.0, 3.0, 4, 5, 0), Reply(2.0, 6.0, 4, 5, 2)]
    assert score_heat(OURS, row, 0, replies, 99) == Heat("small", OURS, 0, 6.0, 1.5, 0.75, 2, 99)
    with pytest.raises(RaceError, match=r"a reply has 4 \+ 4"):
        score_heat(OURS, row, 0, [replies[0], Reply(2.0, 6.0, 4, 4, 0)], 99)


def test_the_engine_gets_the_same_work_in_process():
    engine = FakeEngine()
    engine.tokens_per_step = 2
    replies = generate_together(engine, [[2, 300, 1], [2, 301]], max_tokens=5, sampling=SAMPLING)
    assert [(reply.prompt_tokens, reply.output_tokens) for reply in replies] == [(3, 5), (2, 5)]
    assert all(0 < reply.first_token < reply.last_token for reply in replies)


def test_least_work_by_hand():
    # Positions 0 and 1 run once, and 2 to 4 for each client: 8 tokens, of which 4 lead to a draw.
    products = 2 * 8 * 2048 + (8 + 4) * 13_312 + 4 * 3200
    pairs = (1 + 2 + 2 * 3 * 3) + 2 * (4 + 5)
    # Decoding position 4 reads 3 keys of each client's own on both layers, and 2 shared ones on the global.
    cache_bytes = (6 + 8) * 64 * 2
    assert least_work(CONFIG, ROW, screened_head=False) == Work(
        2 * (30_720 + 3200) * 34 / 32 + cache_bytes, products + pairs * 128
    )
    q4 = least_work(CONFIG, replace(ROW, model=Q4_270M), screened_head=True)
    assert q4.bytes == 2 * (30_720 + 3200) * 18 / 32 + cache_bytes


def test_the_report_compares_medians(tmp_path):
    times = {LLAMA: [9.0, 6.0, 5.0], OURS: [4.0, 1.0, 5.0], IN_PROCESS: [3.0] * 3, OPENVINO: [5.0] * 3}
    heats = [
        Heat("small", name, number, seconds, 0.5, 0.01, 0, 2**20 * (number + 1))
        for name in times
        for number, seconds in enumerate(times[name])
    ]
    work = least_work(CONFIG, ROW, screened_head=True)
    machine = Machine("Abacus", 2, work.bytes, work.multiply_adds / 2)
    results = summarise([ROW, ROWS["decode"]], heats, machine, {Q8_270M: CONFIG})
    lines = markdown(results, machine, rounds=3).splitlines()
    assert lines[4].endswith("| 4.00 | 1.50 (2.0: **missed**) | 1.25 (1.2: met) |")
    assert lines[-2].split(" | ")[2:] == [
        OURS, "4.00 (1.00-5.00)", "3.0", "1.50 (2.0: **missed**)", "1.25 (1.2: met)",
        "0.50", "10.0", "3", "25%", "50%", "75% |"
    ]  # fmt: skip
    plot(results, tmp_path / "race.png")
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("contender", "cause"), [(OURS, "status 3"), (IN_PROCESS, "did not answer")])
def test_a_contender_that_dies_is_reported_with_its_log(tmp_path, contender, cause):
    launch = Launch(contender, (sys.executable, "-c", "raise SystemExit(3)"))
    with pytest.raises(RaceError, match=f"{cause}.*{contender}.log"), started(launch, tmp_path) as running:
        running.complete([[2]], 1)


def test_children_are_measured_and_ended_with_their_parent():
    child = "import time; data = b'x' * 2**26; print(flush=True); time.sleep(60)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with subprocess.Popen([sys.executable, "-c", parent], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        memory = tree_memory(process.pid)
        end_tree(process.pid)
        assert memory > 2**26
        assert process.communicate(timeout=10)[0] == b""  # the pipe closes only when the child is gone too
