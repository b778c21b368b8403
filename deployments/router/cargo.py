"""What a router has a replica hold for its jobs, and whether one more fits in what was planned for that."""

from collections import Counter

from deployments.router.jobs import Job
from deployments.router.parcels import Parcel, ParcelName, parcel_bytes
from deployments.router.shares import Shares

SMALL_JOBS_SHARE = 1 / 4  # of the memory, which is kept so that small jobs need only a place
GREED = 3


class Cargo:
    def __init__(self, limit: int, places: int) -> None:
        self.parcels: dict[ParcelName, Parcel] = {}  # each once, however many jobs name it
        self._users: Counter[ParcelName] = Counter()
        self._payers: dict[ParcelName, str] = {}
        self._small_bytes = int(limit * SMALL_JOBS_SHARE / places)
        self._shares = Shares(int(limit * (1 - SMALL_JOBS_SHARE)))

    def fits(self, job: Job) -> bool:
        """A replica that holds little takes a job of any size, or the largest would never run."""
        parcels = (parcel for name, parcel in job.parcels.items() if name not in self.parcels)
        size = job.replica_bytes + sum(map(parcel_bytes, parcels))
        holds_little = self._shares.total <= self._shares.limit * SMALL_JOBS_SHARE
        return size <= self._small_bytes or holds_little or self._shares.fits(job.owner, size, GREED)

    def add(self, job: Job) -> None:
        self._shares.add(job.owner, job.replica_bytes)
        for name, parcel in job.parcels.items():
            self._users[name] += 1
            if name not in self.parcels:
                self.parcels[name] = parcel
                self._payers[name] = job.owner
                self._shares.add(job.owner, parcel_bytes(parcel))

    def remove(self, job: Job) -> None:
        self._shares.add(job.owner, -job.replica_bytes)
        for name in job.parcels:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                self._shares.add(self._payers.pop(name), -parcel_bytes(self.parcels.pop(name)))
