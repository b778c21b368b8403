"""Each of Ray's workers imports this before its first task, as `environment` arranges."""

import gc

from deployments.ray_adapter import internals

# Between collections. At Python's 700, a start spends a tenth of its time in them, and a router ages each
# message's events as it reads them.
gc.set_threshold(50_000)

internals.keep_import_path()
