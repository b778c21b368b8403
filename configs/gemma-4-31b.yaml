# Gemma 4 31B on nodes of 32 cores and 128 GiB. docs/deploy.md says how to start it and lists every key;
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
        - model: gemma-4-31b # or an absolute path that every node can read
          name: gemma-4-31b-it
          precision: q8
          replicas: 1
          threads: 32
    deployments:
      - name: Router
        user_config: # deploy again to change these, with no restart
          batch_size: 32
          batch_wait_ms: 5
