# Gemma 3 4B on nodes of 16 cores and 16 GiB. docs/deploy.md says how to start it and lists every key;
# `gemma-serve plan` writes a file like this for your own nodes.

proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # Serve's default for a config file is every interface
  port: 8000
logging_config:
  enable_access_log: false

applications:
  - name: gemma
    import_path: serve_app.app:build
    args:
      models:
        - model: 4b # or an absolute path that every node can read
          name: gemma-3-4b-it
          precision: q8
          replicas: 1
          threads: 16
          max_batch: 32 # leaves room for the vision tower and a router
    deployments:
      - name: Router
        user_config: # deploy again to change these, with no restart
          batch_size: 32
          batch_wait_ms: 5
