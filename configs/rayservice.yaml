# Gemma 3 4B under KubeRay 1.5.1 or newer, which `authOptions` needs.
# Build configs/Dockerfile, push it, and put its name in both `image` lines.
# Clients need an API key: kubectl create secret generic gemma-serve --from-file=api-keys=FILE
# This secret is optional: kubectl create secret generic hugging-face --from-literal=token=hf_...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: gemma
spec:
  rayClusterDeletionDelaySeconds: 3600 # after an upgrade, the old cluster drains for `request_timeout_s`
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      enable_access_log: false
    applications:
      - name: gemma
        import_path: serve_app.app:build
        args:
          api_key_env: GEMMA_SERVE_API_KEY # named, so that the routers cannot start without it
          models:
            - model: 4b
              precision: q8
              threads: 16
              autoscaling:
                max_replicas: 4
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # routers only
        object-store-memory: "268435456"
      template:
        spec:
          containers:
            - name: head
              image: gemma-serve
              env:
                - name: GEMMA_SERVE_API_KEY # one key to a line
                  valueFrom:
                    secretKeyRef: { name: gemma-serve, key: api-keys }
                - name: HF_TOKEN # the head chooses the files that every worker loads
                  valueFrom:
                    secretKeyRef: { name: hugging-face, key: token, optional: true }
              resources:
                limits: { cpu: 4, memory: 8Gi }
    workerGroupSpecs:
      - groupName: replicas
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams:
          object-store-memory: "268435456"
        template:
          spec:
            containers:
              - name: worker
                image: gemma-serve
                env:
                  - name: HF_TOKEN
                    valueFrom:
                      secretKeyRef: { name: hugging-face, key: token, optional: true }
                resources:
                  limits: { cpu: 16, memory: 20Gi, ephemeral-storage: 20Gi } # the download and its packed copy
                volumeMounts:
                  - { name: cache, mountPath: /home/gemma/.cache }
            volumes:
              - { name: cache, emptyDir: {} } # a persistent volume saves the download and the packing
