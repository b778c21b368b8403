"""Each of Ray's workers imports this before its first task, as `environment` arranges."""

from deployments.ray_adapter import internals

internals.keep_import_path()
