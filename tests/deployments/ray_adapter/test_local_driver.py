"""Nothing here starts Ray: Serve's status is made up."""

from types import SimpleNamespace

import pytest

from deployments.ray_adapter import local_driver
from deployments.ray_adapter.local_cluster import ClusterError
from deployments.settings import Settings

SETTINGS = Settings(models=[{"model": "always"}, {"model": "sleepy", "on_demand": True}])


def is_running(monkeypatch, always, sleepy):
    def application(name, status):
        message = "A replica failed to start\nOSError: damaged" if status == "DEPLOY_FAILED" else ""
        return SimpleNamespace(
            status=status, message="", deployments={name: SimpleNamespace(message=message)}
        )

    statuses = {"Router": "RUNNING", "model-always": always, "model-sleepy": sleepy}
    status = SimpleNamespace(applications={name: application(name, each) for name, each in statuses.items()})
    monkeypatch.setattr(local_driver, "serve", SimpleNamespace(status=lambda: status))
    return local_driver._is_running(SETTINGS)


@pytest.mark.parametrize("sleepy", ["RUNNING", "DEPLOYING", "DEPLOY_FAILED"])
def test_a_model_that_an_early_request_wakes_does_not_decide_the_start(monkeypatch, sleepy):
    assert not is_running(monkeypatch, "DEPLOYING", sleepy)
    assert is_running(monkeypatch, "RUNNING", sleepy)
    with pytest.raises(ClusterError, match="damaged"):
        is_running(monkeypatch, "DEPLOY_FAILED", sleepy)
