"""People come with the flags of llama-server and vLLM. They are told ours, since the meanings differ."""

from collections.abc import Collection, Iterable

_OURS = {
    "--model": "-m -hf -hfr --hf-repo --hf-file -mu --model-url",
    "--max-context": "-c --ctx-size --max-model-len",
    "--threads": "-t -tb --threads-batch",
    "--max-batch": "-np --parallel --max-num-seqs",
    "--step-tokens": "-b -ub --ubatch-size --max-num-batched-tokens",
    "--name": "-a --alias --served-model-name",
    "--precision": "--dtype -q --quantization",
    "--draft-model": "-md --model-draft -hfd --speculative-config --speculative-model",
    "--adapter": "--lora --lora-modules --enable-lora",
    "--mmproj": "-mm",
    "--no-images": "--no-mmproj --language-model-only",
    "--replicas": "-dp --data-parallel-size",
    "--cache-bytes": "--kv-cache-memory-bytes --gpu-memory-utilization",
    "--memory-share": "-cram --cache-ram",
    "--prefix-store": "--slot-save-path",
    "--no-prefix-cache": "--no-enable-prefix-caching --no-cache-prompt",
    "--thinking-budget": "--reasoning-budget",
    "--cors-origins": "--allowed-origins",
    "--max-tokens": "-n --predict --n-predict",
}
_NEEDLESS = {
    "everything runs on the CPU": "-ngl --gpu-layers --n-gpu-layers --device -tp --tensor-parallel-size",
    "that is always on": "--jinja -fa --flash-attn -cb --cont-batching --metrics --enable-prefix-caching "
    "--enable-chunked-prefill --enable-auto-tool-choice",
    "the model's files decide that": "--embedding --embeddings --reranking "
    "--tool-call-parser --reasoning-parser",
    "a model's own code is never run": "--trust-remote-code",
}
_ADVICE = {flag: ours for ours, theirs in _OURS.items() for flag in theirs.split()}
_REASONS = {flag: reason for reason, theirs in _NEEDLESS.items() for flag in theirs.split()}


def advice(arguments: Iterable[str], own_flags: Collection[str]) -> list[str]:
    """A line for each of theirs that this command has an answer to."""
    lines = []
    for flag in (each.partition("=")[0].replace("_", "-") for each in arguments):
        # argparse takes the start of a flag for the flag.
        if not any(own.startswith(flag) for own in own_flags):
            lines += [f"for {flag}, use {_ADVICE[flag]}"] if _ADVICE.get(flag) in own_flags else []
            lines += [f"leave out {flag}: {_REASONS[flag]}"] if flag in _REASONS else []
    return lines
