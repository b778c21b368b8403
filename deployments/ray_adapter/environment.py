"""The environment in which Ray contacts nothing outside this machine, and costs as little as it can."""

import os
import secrets
import site
from pathlib import Path

from gemma_engine.system.paths import cache_dir

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # or `ray start` reports that statistics are off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or, under `uv run`, each worker installs the project again
    "RAY_automatic_object_spilling_enabled": "0",  # or large requests could be written to disk
}

# Python and Ray each put the current folder on the import path, ahead of what is installed.
_INSTALLED_CODE_ONLY = {
    "PYTHONSAFEPATH": "1",
    "RAY_preload_python_modules": "deployments.ray_adapter.worker_start",
}

_LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name
    # Or a leftover cluster could silently share the port. Not on a real cluster, where a proxy that is
    # started again would then wait a minute for its port.
    "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",
}

# The user's own values for these are kept.
_TUNING = {
    "RAY_agent_register_timeout_ms": "120000",  # a busy machine can take longer than Ray allows
    "RAY_worker_niceness": "0",  # at Ray's 15, any other process outranks the replicas and routers
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # our deployments never block their loop
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",  # or the proxy would buffer for a client without limit
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen replica cannot drain
    "RAY_SERVE_PROXY_USE_GRPC": "1",  # likewise, and it costs less
    "RAY_SERVE_QUEUE_LENGTH_CACHE_TIMEOUT_S": "86400",  # or a request after a pause first waits for a probe
}

# For the private cluster: what only Ray's dashboard and autoscaler read costs CPU even when idle.
LEAN = {
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.2",  # a model that wakes waits for three of these
    # For a year's running. Ray would keep 2.5 GB of each log, and the records of 100,000 dead replicas.
    "RAY_ROTATION_MAX_BYTES": str(4 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_maximum_gcs_destroyed_actor_cached_count": "100",
}


def quiet_environment(home: Path, loopback_only: bool = True) -> dict[str, str]:
    """This process's environment, changed for a Ray whose HOME is `home`, which is made ready here.

    Ray asks cloud metadata addresses where it is running, unless it finds a bootstrap file in its HOME.
    """
    (home / ".ray").mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    token = home / ".ray" / "auth_token"
    token.touch(mode=0o600)
    if not token.read_text():
        token.write_text(secrets.token_hex(32))
    moved = {"HOME": str(home), "GEMMA_SERVE_CACHE": str(cache_dir())}
    return (
        _TUNING
        | _under_real_home()
        | dict(os.environ)
        | _QUIET
        | _INSTALLED_CODE_ONLY
        | (_LOOPBACK_ONLY if loopback_only else {})
        | moved
    )


def _under_real_home() -> dict[str, str]:
    """Caches, credentials and packages that must stay where they are when HOME moves."""
    home = Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    places = {
        "XDG_CACHE_HOME": cache,
        "HF_HOME": cache / "huggingface",
        "KAGGLEHUB_CACHE": home / ".cache" / "kagglehub",
        "KAGGLE_CONFIG_DIR": home / ".kaggle",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    if (access_token := home / ".kaggle" / "access_token").exists():
        places["KAGGLE_API_TOKEN"] = access_token  # the variable may name a file
    return {name: str(path) for name, path in places.items()}
