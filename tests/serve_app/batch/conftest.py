from contextlib import nullcontext

import pytest

from serve_app.batch import service


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GEMMA_SERVE_API_KEY", raising=False)
    monkeypatch.setattr(service, "PAUSES_S", (0, 0))
    monkeypatch.setattr("serve_app.cli.batch.signals_interrupt", nullcontext)  # it runs on a thread
