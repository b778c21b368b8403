"""Serve's plug-in for routing calls, reduced to obedience: the choice has been made in `placement`.

Serve pickles this module by value, so it must hold no state of its own.
"""

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from deployments.ray_adapter import internals
from deployments.ray_adapter.serve_link import report_replicas


class PinnedRouter(RequestRouter):
    """Sends a call to the replica named by its first argument, and reports which replicas exist."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        internals.back_off(pending_request)
        wanted = pending_request.args[0]
        return [[replica for replica in candidate_replicas if replica.replica_id.unique_id == wanted]]

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._report()

    def on_replica_actor_died(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_died(replica_id)
        self._report()

    def _report(self) -> None:
        report_replicas(
            internals.deployment_of(self), {replica_id.unique_id for replica_id in self.curr_replicas}
        )
