"""All that knows Ray: the two Serve deployments, the private cluster, and the `internals` that they need."""
