"""Files of the published sizes and types. They are sparse: a header, and then a hole."""

import math
from collections import Counter

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Quant

from gemma_engine.loading import open_checkpoint
from gemma_engine.loading.choices import describe_choices
from gemma_engine.loading.memory_plan import plan_memory
from gemma_engine.models import PRESETS
from gemma_engine.system.memory import GIB
from gemma_engine.types import EngineOptions
from loadtest.race.random_models import gemma4_keys, gguf_tensors, is_float
from tests.goldens import load_golden

EXPERTS = load_golden("published")["26B-A4B"]


def write_sparse(path, size, mix):
    """`mix` gives the layers of each type by a tensor's name, and the type of the "rest"."""
    config, writer = PRESETS[size].config, gguf.GGUFWriter(path, "gemma4")
    for key, value in gemma4_keys(config).items():
        writer.add_key_value(f"gemma4.{key}", value, gguf.GGUFValueType.get_type(value))
    divisors = np.minimum(config.layers[-1].rope.divisors, 1e30).astype(np.float32)
    writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    types = {part: Counter(counts).elements() for part, counts in mix.items() if isinstance(counts, dict)}
    for name, shape in {name: shape for name, shape, _ in gguf_tensors(config)}.items():
        own = types.get(name.split(".")[-2], iter(()))
        kind = Quant.F32 if is_float(name, shape) else Quant[next(own, mix["rest"])]
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), kind)
    sizes = [writer.ggml_pad(each.nbytes, 32) for each in writer.tensors[0].values()]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.write_tensor_data(divisors)
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + sum(sizes[1:]))
    return len(sizes)


def planned(path):
    return plan_memory(open_checkpoint(str(path)), EngineOptions(), 256 * GIB)


@pytest.mark.parametrize("name", EXPERTS["mixes"])
def test_each_mix_of_the_26b_takes_its_own_size(tmp_path, name):
    mix, path = EXPERTS["mixes"][name], tmp_path / "m.gguf"
    assert write_sparse(path, "gemma-4-26b-a4b", mix) == EXPERTS["tensors"]
    assert path.stat().st_size + EXPERTS["header_bytes"] == pytest.approx(mix["bytes"], rel=1e-4)
    plan = planned(path)
    assert plan.weight_bytes < 1.1 * mix["bytes"]
    assert not plan.widened


def test_so_does_the_31b_by_llama_cpps_recipe_for_iq4_xs(tmp_path):
    mix = {"token_embd": {"Q6_K": 1}, "attn_v": {"Q5_K": 60}, "ffn_down": {"Q5_K": 7}, "rest": "IQ4_XS"}
    write_sparse(path := tmp_path / "m.gguf", "gemma-4-31b", mix)
    assert planned(path).weight_bytes < 1.1 * path.stat().st_size


def test_a_widened_type_is_named_with_its_cost(tmp_path):
    write_sparse(path := tmp_path / "m.gguf", "gemma-4-31b", {"ffn_up": {"Q2_K": 60}, "rest": "Q4_K"})
    more = 60 * 21504 * 5376 * (34 / 32 - 84 / 256) / GIB
    assert describe_choices(planned(path))["widened"].startswith(f"Q2_K takes {more:.2f} GiB more than")
