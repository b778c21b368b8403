"""How the processes of one test run share this machine: a part of its cores each, and what XLA compiles."""

import os
import shutil
import tempfile
from functools import partial

CORES_VARIABLE = "GEMMA_SERVE_TEST_CORES"  # all that the run may use


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        _keep_to_own_cores(
            int(config.workerinput["workerid"].removeprefix("gw")), config.workerinput["workercount"]
        )
        return
    # The rest is inherited by the workers, and by the servers that tests start.
    if hasattr(os, "sched_getaffinity"):
        os.environ[CORES_VARIABLE] = " ".join(map(str, sorted(os.sched_getaffinity(0))))
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="gemma-programs-")
        config.add_cleanup(partial(shutil.rmtree, folder, ignore_errors=True))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or hundreds of processes would compile Ray and JAX anew


def all_cores():
    return [int(core) for core in os.environ.get(CORES_VARIABLE, "").split()]


def _keep_to_own_cores(worker, num_workers):
    """The kernels' threads spin while they wait, so they would take a core that another worker needs."""
    if own := all_cores()[worker::num_workers]:
        os.sched_setaffinity(0, own)
