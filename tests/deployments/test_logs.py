import logging
import threading

from deployments.logs import PipeHandler, reading_logs


def test_a_stuck_reader_holds_no_writer_up_and_is_told_what_it_lost(tmp_path):
    entries = []
    may_read = threading.Event()
    has_caught_up = threading.Event()

    def on_entry(entry):
        may_read.wait()
        entries.append(entry)
        if entry["message"] == "again":
            has_caught_up.set()

    with reading_logs(tmp_path / "log", on_entry):
        handler = PipeHandler(str(tmp_path / "log"), "router")
        for _ in range(400):
            handler.handle(logging.makeLogRecord({"msg": "a\nb" * 3000}))
        may_read.set()
        num_written = 400
        while not has_caught_up.wait(0.01):
            handler.handle(logging.makeLogRecord({"msg": "again"}))
            num_written += 1
        handler.close()
    num_lost = sum(entry.get("lost_lines", 0) for entry in entries)
    assert num_lost > 200 and len(entries) + num_lost == num_written
    assert {entry["message"] for entry in entries} == {"a\nb" * 3000, "again"}
