# Gemma 3 270M on a Ray cluster that is already running. To try it on one machine:
#
#   gemma-serve exec ray start --head --block --num-gpus=0 --object-store-memory=268435456
#   gemma-serve exec serve deploy configs/gemma-3-270m.yaml    # in another terminal; it does not wait
#   gemma-serve exec serve status
#
# `gemma-serve exec` keeps Ray on loopback, and from querying cloud metadata addresses.
# Every key of `args` is in deployments/settings.py; an unknown one is an error.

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
      batch_size: 32
      batch_wait_ms: 5
      max_queue: 4096
      models:
        - model: 270m # or an absolute path that every node can read
          name: gemma-3-270m-it
          precision: q8
          replicas: 1
          max_batch: 64
