"""Why the router may fail a request that is itself well formed."""


class RouterError(Exception):
    code: str  # names the cause to clients, and in metrics


class BusyError(RouterError):
    """The same request may be taken later."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class QueueFullError(BusyError):
    code = "queue_full"


class RateLimitError(BusyError):
    """Its key has reached a limit of its own."""

    code = "rate_limit_exceeded"


class TooLargeError(RouterError):
    """It would not fit in the router's memory even alone."""

    code = "request_too_large"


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


class CancelledByOperatorError(RouterError):
    code = "request_cancelled"
