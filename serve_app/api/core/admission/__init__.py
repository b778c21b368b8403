"""Where a request's bytes and work are counted against its key and this process, before they are spent.

Every POST gets an `Admission` when its headers arrive, and loses it when it is answered or its client leaves.
A route says through it what it is about to keep, and has it run whatever takes long.
"""

from serve_app.api.core.admission.admission import (
    WORK_BYTES_PER_CHARACTER,
    Admission,
    Resources,
    admission_of,
    unsent_bytes,
)
from serve_app.api.core.admission.record import Record

__all__ = ["WORK_BYTES_PER_CHARACTER", "Admission", "Record", "Resources", "admission_of", "unsent_bytes"]
