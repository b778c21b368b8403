"""OpenVINO GenAI as a contender: PYTHON openvino_peer.py FOLDER THREADS

It answers as `in_process` does, and also gives logits for a text. It imports nothing of this project, so that
it can run in an environment of its own.
"""

import json
import sys
import time
from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np
import openvino
import openvino_genai

# The fastest that were found on Zen 4, where they are up to twice as fast as its defaults.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}


class Peer:
    def __init__(self, folder: str, threads: int) -> None:
        self._folder = folder
        self._settings = SETTINGS | {"INFERENCE_NUM_THREADS": threads}

    @cached_property
    def _pipeline(self) -> Any:
        scheduling = openvino_genai.SchedulerConfig()
        scheduling.cache_size = 1  # GiB
        return openvino_genai.ContinuousBatchingPipeline(self._folder, scheduling, "CPU", self._settings)

    @cached_property
    def _model(self) -> Any:
        return openvino.compile_model(f"{self._folder}/openvino_model.xml", "CPU", self._settings)

    def generate(self, prompts: list[list[int]], max_tokens: int, sampling: dict[str, Any]) -> list[dict]:
        pipeline = self._pipeline
        first: dict[int, float] = {}
        last: dict[int, float] = {}
        tokens: Counter[int] = Counter()
        start = time.perf_counter()
        handles = []
        for seed, prompt in enumerate(prompts):
            config = openvino_genai.GenerationConfig(
                max_new_tokens=max_tokens, ignore_eos=True, do_sample=True, rng_seed=seed, **sampling
            )
            handles.append(pipeline.add_request(seed, openvino.Tensor(np.array([prompt], np.int64)), config))
        while pipeline.has_non_finished_requests():
            pipeline.step()
            for seed, handle in enumerate(handles):
                while handle.can_read():
                    count = sum(len(output.generated_ids) for output in handle.read().values())
                    if count:
                        last[seed] = time.perf_counter() - start
                        first.setdefault(seed, last[seed])
                        tokens[seed] += count
        return [
            {
                "first_token": first[seed],
                "last_token": last[seed],
                "prompt_tokens": len(prompt),
                "output_tokens": tokens[seed],
                "cached_tokens": 0,
            }
            for seed, prompt in enumerate(prompts)
        ]

    def save_logits(self, prompt: list[int], reply: list[int], path: str) -> None:
        """Those after each token of the reply, which goes in a token at a time, as it would be written."""
        request = self._model.create_infer_request()
        logits = []
        length = 0
        for tokens in (prompt, *([token] for token in reply)):
            inputs = {
                "input_ids": np.array([tokens]),
                "position_ids": np.arange(length, length + len(tokens))[None],
                "attention_mask": np.ones((1, length + len(tokens)), np.int64),
                "beam_idx": np.zeros(1, np.int32),
            }
            logits.append(request.infer(inputs)["logits"][0, -1].copy())
            length += len(tokens)
        np.save(path, logits[1:])


def main() -> None:
    peer = Peer(sys.argv[1], int(sys.argv[2]))
    for line in sys.stdin:
        question = json.loads(line)
        answer = peer.save_logits if "path" in question else peer.generate
        print(json.dumps(answer(**question)), flush=True)


if __name__ == "__main__":
    main()
