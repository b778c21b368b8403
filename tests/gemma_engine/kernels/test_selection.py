import pytest

from gemma_engine import Engine, ModelError, kernels


@pytest.fixture
def three_variants(monkeypatch):
    good = {bf16: kernels.run_self_test("portable", bf16) for bf16 in (False, True)}
    monkeypatch.setattr(kernels, "runnable_variants", lambda: ["avx512", "avx2", "portable"])
    monkeypatch.setattr(kernels, "run_self_test", lambda variant, bf16: good[bf16])
    return good


@pytest.mark.parametrize("fastest", ["avx512", "avx2"])
def test_the_fastest_variant_is_chosen(three_variants, monkeypatch, fastest):
    monkeypatch.setattr(kernels, "_is_clearly_faster", lambda variant, other: variant == fastest)
    assert kernels.select_variant() == fastest


def test_a_variant_that_disagrees_is_dropped_with_a_warning(three_variants, monkeypatch, caplog):
    monkeypatch.setattr(
        kernels, "run_self_test", lambda variant, bf16: three_variants[bf16] + 0.01 * (variant == "avx512")
    )
    assert kernels.select_variant() == "avx2"
    assert "avx512 kernels disagree" in caplog.text


def test_other_bits_in_bf16_set_apart_only_models_that_use_it(three_variants, monkeypatch):
    monkeypatch.setattr(
        kernels,
        "run_self_test",
        lambda variant, bf16: three_variants[bf16] + 1e-6 * (bf16 and variant == "amx"),
    )
    assert kernels.arithmetic("amx", bf16_dots=False) == kernels.arithmetic("avx2", bf16_dots=False)
    assert kernels.arithmetic("amx", bf16_dots=True) != kernels.arithmetic("avx2", bf16_dots=True)


@pytest.mark.parametrize(("error", "chosen"), [(0, "avx512bf16"), (1e-6, "avx512")])
def test_bf16_dots_are_used_only_if_they_give_the_usual_bits(three_variants, monkeypatch, error, chosen):
    monkeypatch.setattr(kernels, "runnable_variants", lambda: ["avx512bf16", "avx512", "portable"])
    monkeypatch.setattr(kernels, "_is_clearly_faster", lambda variant, other: False)
    monkeypatch.setattr(
        kernels,
        "run_self_test",
        lambda variant, dots: three_variants[dots] + error * (dots and variant == "avx512bf16"),
    )
    assert kernels.select_variant() == chosen


def test_a_variant_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(kernels.VARIANT_VARIABLE, "mmx")
    with pytest.raises(ModelError, match=r"'mmx'.*portable"):
        kernels.select_variant()


def test_missing_kernels_stop_the_engine_and_name_the_way_out(monkeypatch, tiny_model):
    monkeypatch.setattr(kernels, "__path__", [])
    monkeypatch.setattr(kernels, "load_library", kernels.load_library.__wrapped__)
    with pytest.raises(ModelError, match="--ops reference"):
        Engine.load(tiny_model("qwen3"))


def test_a_variant_that_was_not_built_is_named_with_the_cure(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "_variants_of_cpu", lambda: ["newest", "portable"])
    monkeypatch.delenv(kernels.VARIANT_VARIABLE, raising=False)
    assert kernels.select_variant() == "portable"
    assert "could run the newest kernels, but the compiler or the assembler was too old" in caplog.text
