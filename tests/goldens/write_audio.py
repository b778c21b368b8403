"""Record what transformers makes of speech, and what llama.cpp's converter makes of the tiny audio towers.

apt-get install espeak-ng
pip install torch transformers gguf av
python -m tests.goldens.write_audio LLAMA_CPP/convert_hf_to_gguf.py
"""

import io
import json
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from tests.downloads import download_templates
from tests.goldens import FOLDER
from tests.goldens.write_images import load, record_mmproj
from tests.recordings import RATE, SPEECH, recorded, samples_of, speech
from tests.tiny_hearing import AUDIO_MARKERS, CONFORMER, HEARING_MODELS, chats, write_hearing_model

SENTENCE = "The meeting starts at nine. Please bring the signed invoices."
FRAMES = (0, 1, 37, 120, 200)  # of the spectrogram of 32,161 samples, which ends with the last of them


def rounded(values):
    return np.asarray(values, np.float64).round(4).tolist()


def processor_for(name, folder, template):
    """Without the parts for images and video, which need torchvision."""
    names = dict(zip(("boa_token", "audio_token", "eoa_token"), AUDIO_MARKERS.values(), strict=True))
    names |= {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(
        folder, pad_token="<pad>", extra_special_tokens=names
    )
    kind, extractor = (
        (hf.Gemma4Processor, hf.Gemma4AudioFeatureExtractor())
        if name == CONFORMER
        else (hf.Gemma4UnifiedProcessor, hf.Gemma4UnifiedAudioFeatureExtractor())
    )
    kind.check_argument_for_proper_class = lambda *_: None
    return kind(extractor, None, tokenizer, None, template)


def answer(model, processor, parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "audio"} for part in parts
    ]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    clips = [np.float32(part / 32768) for part in parts if not isinstance(part, str)]
    inputs = processor(text=text, audio=clips, return_tensors="pt", add_special_tokens=False)
    prompt = inputs["input_ids"][0]

    given = []
    hook = model.model.language_model.register_forward_pre_hook(
        lambda _, __, named: given.append(named["inputs_embeds"][0]), with_kwargs=True
    )
    output = model.generate(
        **inputs, max_new_tokens=2, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    hook.remove()
    soft_tokens = given[0][prompt == processor.audio_token_id]
    best = [logits[0].double().log_softmax(0).topk(8) for logits in output.logits]
    return {
        "prompt": [[token, len(list(run))] for token, run in groupby(prompt.tolist())],
        "soft_tokens": {"mean": rounded(soft_tokens.mean(0)), "last": rounded(soft_tokens[-1])},
        "reply": output.sequences[0, len(prompt) :].tolist(),
        "tokens": [each.indices.tolist() for each in best],
        "logprobs": [rounded(each.values) for each in best],
    }


def spectrogram():
    features = hf.Gemma4AudioFeatureExtractor()([np.float32(speech(32_161) / 32768)], sampling_rate=RATE)
    real = features["input_features"][0][features["input_features_mask"][0]]
    assert len(real) == FRAMES[-1] + 1
    return {frame: rounded(real[frame]) for frame in FRAMES}


@torch.no_grad()
def main():
    spoken = subprocess.run(["espeak-ng", "--stdout", SENTENCE], capture_output=True, check=True).stdout
    SPEECH.write_bytes(recorded(samples_of(io.BytesIO(spoken)), "flac"))
    golden = {"spectrogram": spectrogram(), "mmproj": {}}
    with tempfile.TemporaryDirectory() as scratch:
        template = download_templates(Path(scratch))["gemma4"]
        for name in HEARING_MODELS:
            model = load(folder := write_hearing_model(name, Path(scratch, name)))
            processor = processor_for(name, folder, template)
            golden[name] = {chat: answer(model, processor, parts) for chat, parts in chats().items()}
            golden["mmproj"][name] = record_mmproj(folder, sys.argv[1])
    (FOLDER / "audio.json").write_text(json.dumps(golden, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
