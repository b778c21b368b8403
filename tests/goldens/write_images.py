"""Record what transformers answers about images, and what llama.cpp's converter makes of the tiny towers.

    pip install torch torchvision transformers gguf pillow
    python -m tests.goldens.write_images LLAMA_CPP/convert_hf_to_gguf.py

Gemma 4 12B is given a static cache. Only then does transformers keep its global layers causal within an
image, as it does for the other sizes, and as llama.cpp does.
"""

import json
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers as hf

from tests.conversions import REARRANGEMENTS, hf_tensors
from tests.downloads import download_templates
from tests.goldens import FOLDER
from tests.goldens.write_conversions import header_keys
from tests.tiny_towers import GEMMA3_TOKENS, TOWERS, chats, write_seeing_model
from tests.trained_tower import SMOLVLM, trained_chats

BUDGETS = {"low": 70, "auto": 280, "high": 560}


def tiny_processor(name, folder, templates, detail):
    tower, is_gemma3 = TOWERS[name], name == "gemma-27b-like"
    markers = (
        ("<start_of_image>", "<image_soft_token>", "<end_of_image>")
        if is_gemma3
        else ("<|image>", "<|image|>", "<image|>")
    )
    names = dict(zip(("boi_token", "image_token", "eoi_token"), markers, strict=True))
    names |= (
        {} if is_gemma3 else {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    )
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(
        folder, pad_token="<pad>", extra_special_tokens=names
    )
    if is_gemma3:
        images = hf.Gemma3ImageProcessorPil(size=dict.fromkeys(("height", "width"), tower["image_size"]))
        processor = hf.Gemma3Processor(images, tokenizer, templates["gemma3"], GEMMA3_TOKENS)
        return processor, {"do_pan_and_scan": detail == "high"}
    settings = {"patch_size": tower["patch_size"], "max_soft_tokens": BUDGETS[detail]}
    if name == "gemma-12b-like":
        parts = hf.Gemma4UnifiedAudioFeatureExtractor(), hf.Gemma4UnifiedImageProcessor(**settings), tokenizer
        return hf.Gemma4UnifiedProcessor(*parts, hf.Gemma4UnifiedVideoProcessor(), templates["gemma4"]), {}
    parts = hf.Gemma4AudioFeatureExtractor(), hf.Gemma4ImageProcessorPil(**settings), tokenizer
    return hf.Gemma4Processor(*parts, hf.Gemma4VideoProcessor(), templates["gemma4"]), {}


def answer(model, processor, options, turns, steps, alternatives):
    messages = [
        {
            "role": "assistant" if index % 2 else "user",
            "content": [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
                for part in parts
            ],
        }
        for index, parts in enumerate(turns)
    ]
    images = [part for parts in turns for part in parts if not isinstance(part, str)]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[images], return_tensors="pt", add_special_tokens=False, **options)
    inputs.pop("num_crops", None)
    if model.config.model_type == "gemma4_unified":
        inputs |= {"cache_implementation": "static", "disable_compile": True}
    output = model.generate(
        **inputs, max_new_tokens=steps, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt = inputs["input_ids"][0].tolist()
    best = [logits[0].double().log_softmax(0).topk(alternatives) for logits in output.logits]
    return {
        "prompt": [[token, len(list(run))] for token, run in groupby(prompt)],
        "reply": output.sequences[0, len(prompt) :].tolist(),
        "tokens": [each.indices.tolist() for each in best],
        "logprobs": [each.values.numpy().round(5).tolist() for each in best],
    }


def load(source):
    model, report = hf.AutoModelForImageTextToText.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], f"transformers made up these weights: {report['missing_keys']}"
    return model


def record_mmproj(folder, converter):
    """Each tensor as one of the folder's, and what was done to it."""
    images = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": GEMMA3_TOKENS}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    file = folder / "mmproj.gguf"
    subprocess.run(
        [sys.executable, converter, folder, "--mmproj", "--outtype=bf16", "--outfile", file], check=True
    )
    reader, originals = gguf.GGUFReader(file), hf_tensors(folder)
    keys = header_keys(reader)
    tensors = {}
    for tensor in reader.tensors:
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        tensors[tensor.name] = next(
            [tensor.tensor_type.name, values.shape, name, how]
            for name, each in originals.items()
            for how, rearrange in REARRANGEMENTS.items()
            if each.size == values.size and np.allclose(rearrange(each).ravel(), values.ravel(), 1e-6, 0)
        )
    return {"keys": keys, "tensors": tensors}


@torch.no_grad()
def main():
    answers, files = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        templates = download_templates(Path(scratch))
        for name in TOWERS:
            model = load(folder := write_seeing_model(name, Path(scratch, name)))
            answers[name] = {
                chat: answer(model, *tiny_processor(name, folder, templates, detail), turns, 3, 8)
                for chat, (detail, turns) in chats().items()
            }
            files[name] = record_mmproj(folder, sys.argv[1])
    model, processor = load(SMOLVLM), hf.AutoProcessor.from_pretrained(SMOLVLM)
    processor.image_processor = hf.Idefics3ImageProcessorPil.from_pretrained(SMOLVLM)
    answers[SMOLVLM] = {
        chat: answer(model, processor, {"do_image_splitting": detail != "low"}, turns, 16, 3)
        for chat, (detail, turns) in trained_chats().items()
    }
    for file, content in {"images.json": answers, "mmproj.json": files}.items():
        (FOLDER / file).write_text(json.dumps(content, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
