import os

import psutil

from deployments.ray_adapter.log_sweep import sweep_logs


def test_only_old_logs_that_nobody_has_open_go_although_a_process_has_just_ended(tmp_path):
    session = tmp_path / "session_1"
    (session / "logs" / "serve").mkdir(parents=True)
    (tmp_path / "session_latest").symlink_to(session)
    staying = {"logs/quiet.out", "logs/serve/recent.log", "ports.json"}
    for name in (*staying, "logs/dead.err", "logs/serve/dead.log"):
        (session / name).touch()
        if "recent" not in name:
            os.utime(session / name, (0, 0))
    ended = psutil.Popen(["true"])
    ended.wait()

    with (session / "logs/quiet.out").open("a"):
        sweep_logs(tmp_path, [ended, psutil.Process()])
    assert {str(path.relative_to(session)) for path in session.rglob("*") if path.is_file()} == staying
