"""Serve's autoscaler, driven by the load that `deployments.autoscaling` measures."""

import math
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from deployments.autoscaling import LOAD
from deployments.settings import ModelSettings


def scale_by_sequences(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    loads = (context.aggregated_metrics or {}).get(LOAD)
    if not loads or context.config is None:
        return context.target_num_replicas, {}
    return math.ceil(sum(loads.values()) / context.config.target_ongoing_requests), {}


def scale_to_zero(_: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """Serve would wake a model at a request. The supervisor does that, once it has made room."""
    return 0, {}


def replica_count(model: ModelSettings, ordered: int | None) -> dict[str, Any]:
    """The options of a Serve deployment that say how many replicas it has."""
    if ordered == 0:  # which Serve allows only to an autoscaler
        policy = AutoscalingPolicy(policy_function=scale_to_zero)
        return {"autoscaling_config": AutoscalingConfig(min_replicas=0, downscale_delay_s=0, policy=policy)}
    if ordered or not (scaling := model.autoscaling):
        return {"num_replicas": ordered or model.replicas}
    config = AutoscalingConfig(
        min_replicas=model.replicas,
        max_replicas=scaling.max_replicas,
        target_ongoing_requests=scaling.target_sequences or model.max_batch / 2,
        upscale_delay_s=scaling.upscale_delay_s,
        downscale_delay_s=scaling.downscale_delay_s,
        metrics_interval_s=2,
        look_back_period_s=10,
        policy=AutoscalingPolicy(policy_function=scale_by_sequences),
    )
    return {"autoscaling_config": config}
