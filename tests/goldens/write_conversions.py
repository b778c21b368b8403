"""Record what llama.cpp's converter makes of the tiny Gemma 4 models, less their weights.

    python -m tests.goldens.write_conversions LLAMA_CPP/convert_hf_to_gguf.py

`tests/conversions.py` makes the very same files again, so the tests need neither llama.cpp nor PyTorch.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from tests.conversions import RECORD, hf_tensors
from tests.tiny_models import ASSISTANT, GEMMA4_MODELS, write_tiny_model


def header_keys(reader):
    return {
        key: [[kind.name for kind in field.types], field.contents()]
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }


def record(folder, file):
    reader, originals = gguf.GGUFReader(file), hf_tensors(folder)
    keys = header_keys(reader)
    tensors = {}
    for tensor in reader.tensors:
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        sources = [name for name, each in originals.items() if np.array_equal(each, values)]
        tensors[tensor.name] = [tensor.tensor_type.name, sources[0] if sources else values.tolist()]
    return {"keys": keys, "tensors": tensors, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}


def main():
    records = {}
    for name in (*GEMMA4_MODELS, ASSISTANT):
        with tempfile.TemporaryDirectory() as scratch:
            folder, file = write_tiny_model(name, Path(scratch, name)), Path(scratch, "model.gguf")
            subprocess.run(
                [sys.executable, sys.argv[1], folder, "--outtype=bf16", "--outfile", file], check=True
            )
            records[name] = record(folder, file)
    RECORD.write_text(json.dumps(records, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
