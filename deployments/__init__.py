"""What runs on Ray: the router, the model replicas, and a private cluster to hold them."""
