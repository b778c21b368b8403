import pytest

from gemma_engine import Engine, ModelError, kernels


def test_the_fastest_variant_is_chosen():
    assert kernels.select_variant() == kernels.runnable_variants()[0]


def test_a_variant_that_disagrees_is_dropped_with_a_warning(monkeypatch, caplog):
    good = kernels.run_probe("portable")
    bad = good.copy()
    bad[-1] += 0.01
    monkeypatch.setattr(kernels, "runnable_variants", lambda: ["avx512", "avx2", "portable"])
    monkeypatch.setattr(kernels, "run_probe", lambda variant: bad if variant == "avx512" else good)
    assert kernels.select_variant() == "avx2"
    assert "avx512 kernels disagree" in caplog.text


def test_a_variant_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(kernels.VARIANT_VARIABLE, "mmx")
    with pytest.raises(ModelError, match=r"'mmx'.*portable"):
        kernels.select_variant()


def test_missing_kernels_stop_the_engine_and_name_the_way_out(monkeypatch, tiny_model):
    monkeypatch.setattr(kernels, "__path__", [])
    monkeypatch.setattr(kernels, "load_library", kernels.load_library.__wrapped__)
    with pytest.raises(ModelError, match="--ops reference"):
        Engine.load(tiny_model("qwen3"))
