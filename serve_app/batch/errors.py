"""The two ways in which a job goes wrong."""


class JobError(Exception):
    """The job cannot go on. The message names the cause and the remedy."""


class RowError(Exception):
    """One row cannot be answered. It gets an error row, and the job goes on."""

    def __init__(self, message: str, code: str = "invalid_row") -> None:
        super().__init__(message)
        self.code = code
