"""Why the router may fail a request that is itself well formed."""


class RouterError(Exception):
    code: str  # names the cause to clients, and in metrics


class QueueFullError(RouterError):
    code = "queue_full"


class UnavailableError(RouterError):
    """No replica can serve this request now, through no fault of the request."""

    code = "model_unavailable"


class DeadlineError(RouterError):
    code = "deadline_exceeded"


class StalledReaderError(RouterError):
    code = "reader_stalled"


class CrashLoopError(RouterError):
    """This request brought down a replica that ran nothing else."""

    code = "request_crashes_replica"
