# Three sizes behind one endpoint, chosen by a request's `model`. Each scales with its own load.
# docs/deploy.md says how to start it and lists every key.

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
        - model: 270m
          name: gemma-3-270m-it
          precision: q8
          threads: 4
          autoscaling:
            max_replicas: 4
        - model: 1b
          name: gemma-3-1b-it
          precision: q8
          threads: 8
          autoscaling:
            max_replicas: 4
        - model: 4b
          name: gemma-3-4b-it
          precision: q8
          threads: 16
          autoscaling:
            max_replicas: 2
    deployments:
      - name: Router
        user_config: # deploy again to change these, with no restart
          batch_size: 32
          batch_wait_ms: 5
