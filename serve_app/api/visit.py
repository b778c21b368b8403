"""One POST from its headers to its end: how far it has got, and ending it early."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from deployments.router.errors import CancelledByOperatorError
from deployments.router.status import OpenRequest, Phase, RequestStatus
from serve_app.api.core.admission import Admission
from serve_app.api.opening import Opening

LAST_WORDS_S = 10.0  # for a client to take its error


class Visit:
    def __init__(self, admission: Admission, opening: Opening) -> None:
        self.is_uploaded = False
        self._id = secrets.token_hex(5)
        self._admission = admission
        self._opening = opening
        self._deadline = asyncio.timeout(None)
        self._ending: Exception | None = None

    @asynccontextmanager
    async def listed_in(self, requests: dict[str, OpenRequest]) -> AsyncIterator[Self]:
        requests[self._id] = self
        try:
            async with self._deadline:
                yield self
        except TimeoutError as error:
            raise (self._ending if self._ending and self._deadline.expired() else error) from None
        finally:
            del requests[self._id]

    def end(self, error: Exception, after_s: float = 0) -> None:
        """Raise that in the request's task, wherever it then waits."""
        if not self._deadline.expired():
            self._ending = error
            self._deadline.reschedule(asyncio.get_running_loop().time() + after_s)

    def cancel(self) -> None:
        error = CancelledByOperatorError("the server's operator has cancelled this request")
        admission = self._admission
        if admission.dispatcher and admission.ticket:  # its reply tells the client, in the protocol's shape
            admission.dispatcher.fail(admission.ticket, error)
        self.end(error, LAST_WORDS_S if admission.ticket else 0)

    def status(self) -> RequestStatus:
        record = self._admission.record
        ticket = self._admission.ticket
        prompts = [job for job in ticket.jobs if not job.repeats_prompt] if ticket else []
        return RequestStatus(
            id=self._id,
            request_id=record.request_id,
            key_name=record.key_name,
            model=record.model,
            phase=self._phase(),
            prompt_tokens=sum(len(job.request.prompt) for job in prompts),
            read_tokens=sum(job.num_read for job in prompts),
            completion_tokens=record.completion_tokens,
            age_s=round(time.monotonic() - record.arrived_at, 3),
        )

    def _phase(self) -> Phase:
        dispatcher = self._admission.dispatcher
        ticket = self._admission.ticket
        if not self.is_uploaded:
            return "uploading"
        if not (dispatcher and ticket):
            return "loading" if self._opening.is_waiting else "preparing"
        if not (ticket.running or dispatcher.replicas.ready):
            return "loading"
        if any(job.generated for job in ticket.jobs):
            return "generating"
        return "reading" if any(job.num_read for job in ticket.jobs) else "queued"
