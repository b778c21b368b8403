"""All that knows Ray: the Serve deployments, the private cluster, and the `internals` that they need."""
