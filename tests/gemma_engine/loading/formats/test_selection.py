"""The table of per-layer embeddings, stored with all of a token's in one row."""

from pathlib import Path

import numpy as np
import pytest

from gemma_engine.errors import ModelError
from gemma_engine.layers.architecture import LAYER_TABLE
from gemma_engine.loading.formats.detect import open_model
from gemma_engine.loading.formats.selection import select
from gemma_engine.loading.formats.tensors import whole_tensor
from gemma_engine.models import FAMILIES, architecture_of
from tests.tiny_models import write_tiny_model

LAYERS = 9
WIDTH = 32


def select_table(config, columns):
    shape = (config.vocab_size, columns)
    table = whole_tensor("embed_tokens_per_layer.weight", shape, lambda: np.zeros(shape, np.float32))
    stacks = {LAYER_TABLE: architecture_of(config).stacks[LAYER_TABLE]}
    names = FAMILIES[config.family].tensor_names
    selected = select(Path("model"), stacks, names, {table.name: table}, "hf", head_dims=[32] * LAYERS)
    return selected[LAYER_TABLE][0]


def test_the_table_of_a_deeper_model_is_not_taken_for_one_with_spare_rows(tmp_path):
    config = open_model(str(write_tiny_model("gemma-e2b-like", tmp_path))).config
    assert select_table(config, LAYERS * WIDTH).shape == (config.vocab_size * LAYERS, WIDTH)
    with pytest.raises(ModelError, match="has the shape"):
        select_table(config, (LAYERS + 1) * WIDTH)
