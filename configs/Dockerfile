# From the repository's root: docker build -f configs/Dockerfile -t gemma-serve .
FROM python:3.11-bookworm AS build
COPY . /source
RUN python -m venv /opt/gemma-serve \
 && /opt/gemma-serve/bin/pip install --no-cache-dir --constraint /source/constraints.txt /source

FROM python:3.11-slim-bookworm
# KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/gemma-serve /opt/gemma-serve
# KubeRay starts Ray through a login shell, which resets PATH.
RUN ln -s /opt/gemma-serve/bin/gemma-serve /opt/gemma-serve/bin/ray /opt/gemma-serve/bin/serve /usr/local/bin/ \
 && useradd --create-home --uid 1000 gemma
USER 1000
WORKDIR /home/gemma

# What `gemma-serve exec --multi-node` sets, for a Ray that KubeRay starts.
# deployments/ray_adapter/environment.py gives the reasons.
RUN echo '{}' > ray_bootstrap_config.yaml && mkdir .cache
ENV PATH=/opt/gemma-serve/bin:$PATH \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    RAY_automatic_object_spilling_enabled=0 \
    PYTHONSAFEPATH=1 \
    RAY_preload_python_modules=deployments.ray_adapter.worker_start \
    RAY_agent_register_timeout_ms=120000 \
    RAY_worker_niceness=0 \
    RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD=0 \
    RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0 \
    RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS=1 \
    RAY_SERVE_PROXY_USE_GRPC=1 \
    RAY_SERVE_QUEUE_LENGTH_CACHE_TIMEOUT_S=86400

# Until it is given a key, it answers nothing from outside the container but /health:
#   docker run -p 8000:8000 -e GEMMA_SERVE_API_KEY gemma-serve
EXPOSE 8000
CMD ["gemma-serve", "serve", "--host", "0.0.0.0"]
