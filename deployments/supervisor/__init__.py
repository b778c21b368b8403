"""Which models have replicas, and which the routers send to. It is all decided here, without Ray."""
