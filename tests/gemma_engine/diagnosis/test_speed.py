import pytest

from gemma_engine.diagnosis.scaling import predict_seconds, typical
from gemma_engine.kernels.pool import Job, Profile
from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.packing.layout import plan_layout


def test_a_prediction_by_hand():
    jobs = [Job(0, 1, 2, 2), Job(0, 10, 20, 3), Job(0, 4, 8, 5)]
    profile = Profile(threads=4, seconds=31, jobs=jobs)
    assert profile.serial_seconds == 1 + 2  # what lies between the jobs, and the job with one task
    assert predict_seconds(profile) == pytest.approx(3 + 3 * 2 + 5 + 2 * 3e-6, abs=1e-9)


def test_an_interrupt_in_one_step_does_not_pass_for_a_long_task():
    calm, interrupted = Profile(4, 9, [Job(0, 8, 8, 1)]), Profile(4, 59, [Job(0, 8, 58, 51)])
    assert typical([calm, interrupted, calm]) == calm


def test_a_step_reads_the_screen_in_place_of_the_head():
    layers, head = 100_270_080, 262_144 * 640  # Gemma 3 270M's published shapes
    layout = plan_layout(open_checkpoint("random:270m"), "q8")
    assert layout.layer_weights == {"q8": layers}
    assert layout.step_bytes("embedding") == pytest.approx(layers * 34 / 32 + head * 18 / 32, rel=0.002)
