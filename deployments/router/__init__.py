"""The router. Only `deployment`, `serve_link` and `pinning` know of Ray."""
