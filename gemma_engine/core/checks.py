"""Which requests a model can run. Each check raises `RequestError`, and needs only the model's card."""

import bisect
from collections.abc import Sequence

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import ContextError, RequestError
from gemma_engine.models import HEARINGS
from gemma_engine.types import AudioConfig, Clip, Request, Span, Task, TowerConfig, UndecodedView, View
from gemma_engine.types.audio import CLIP_SAMPLES


def check_request(card: ModelCard, request: Request) -> None:
    if request.embeds != bool(card.embedder):
        raise _wrong_task(card)
    if card.only_decides and not (request.question and not request.question.tokens):
        message = "this model only answers questions with options: use /v1/decisions or /v1/systemone"
        raise RequestError(message, "model", "wrong_task")
    check_prompt(card, request.prompt + request.generated, request.max_tokens - len(request.generated))
    check_tokens(card, [token for token, _ in request.logit_bias], "logit_bias")
    check_tokens(card, sorted(request.stop_tokens), "stop_token_ids")
    if guidance := request.guidance:
        check_prompt(card, guidance.negative_prompt, request.max_tokens, "negative_prompt")
        _check_spans(card, request, guidance.spans, len(guidance.negative_prompt))
    _check_spans(card, request, request.spans, len(request.prompt))
    _check_question(card, request)
    _check_lens(card, request)
    _check_grammar(card, request)
    _check_room(card, request)


def can_do(card: ModelCard, task: Task) -> bool:
    """A model that writes text can rank too, by its "yes" against its "no"."""
    return card.task == task or (card.task, task) == ("text", "ranking")


def check_task(card: ModelCard, task: Task) -> None:
    if not can_do(card, task):
        raise _wrong_task(card)


def _wrong_task(card: ModelCard) -> RequestError:
    messages = {
        "text": "this model writes text, and gives no embeddings: choose an embedding model",
        "embeddings": "this is an embedding model, which writes no text: use /v1/embeddings",
        "ranking": "this is a reranker, which writes no text and gives no embeddings: use /v1/rerank",
    }
    return RequestError(messages[card.task], "model", "wrong_task")


def check_prompt(card: ModelCard, prompt: tuple[int, ...], max_tokens: int, param: str = "prompt") -> None:
    """That this prompt, and a reply of that length, can be run."""
    if not prompt:
        raise RequestError(f"the {param} has no tokens", param)
    if max_tokens < 0:
        raise RequestError(f"max_tokens must be 0 or more, not {max_tokens}", "max_tokens")
    if len(prompt) + max_tokens > card.context:
        needed = len(prompt) + max_tokens
        reason = f"the request needs {needed}: {len(prompt)} for the prompt and {max_tokens} for the reply"
        raise ContextError(card.context, reason, param, len(prompt), card.context - max_tokens)
    check_tokens(card, prompt, param)


def check_tokens(card: ModelCard, tokens: Sequence[int], param: str) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < card.vocab_size:
            raise RequestError(
                f"token id {token} is outside the vocabulary (0 to {card.vocab_size - 1})", param
            )


def longest_fitting_reply(card: ModelCard, request: Request) -> int:
    """Up to its `max_tokens`. The cache holds any one sequence that the context does, but not always two."""
    lengths = request.prompt_lengths
    replies = range(1, request.max_tokens + 1)
    return bisect.bisect_left(replies, True, key=lambda reply: not card.holds(lengths, reply))


def _check_room(card: ModelCard, request: Request) -> None:
    lengths = request.prompt_lengths
    if card.holds(lengths, request.max_tokens):
        return
    param = "guidance_scale" if request.guidance else "workspace_off"
    fitting = longest_fitting_reply(card, request)
    remedy = f"set max_tokens to {fitting} or less" if fitting else "shorten the prompt"
    raise RequestError(
        f"{param} needs two sequences in the cache at once, and prompts of {lengths[0]} and {lengths[1]} "
        f"tokens with a reply of {request.max_tokens} do not fit: {remedy}, "
        "or serve with a larger --cache-bytes. A smaller --max-batch leaves more of that to long prompts",
        param,
        "context_length_exceeded",
    )


def _check_spans(card: ModelCard, request: Request, spans: Sequence[Span], prompt_length: int) -> None:
    end = 0
    for span in spans:
        if not end <= span.start < span.stop < prompt_length:
            raise RequestError("the spans must be in order, apart, and before the prompt's last token")
        if not (medium := request.media.get(span.digest)):
            raise RequestError("the request names an image or a clip that it does not hold")
        if isinstance(medium, Clip):
            _check_clip(card.require_audio_tower("audio"), medium, span.stop - span.start)
        else:
            _check_view(card.require_tower("images"), medium, span.stop - span.start)
        end = span.stop


def _check_clip(tower: AudioConfig, clip: Clip, num_tokens: int) -> None:
    is_whole_samples = len(clip.data) % 2 == 0 and clip.size <= CLIP_SAMPLES
    if not is_whole_samples or HEARINGS[tower.kind].count_tokens(clip.size) != num_tokens:
        raise RequestError(f"the tower makes no {num_tokens} tokens of {len(clip.data)} bytes of sound")


def _check_view(tower: TowerConfig, view: View | UndecodedView, num_tokens: int) -> None:
    width, height = view.size
    side = tower.patch * tower.cell
    is_whole_cells = width % side == height % side == 0 and width * height == num_tokens * side**2
    fits = num_tokens <= tower.most_tokens and 0 < max(view.size) <= tower.positions * tower.patch
    lacks_pixels = isinstance(view, View) and len(view.pixels) != 3 * width * height
    if lacks_pixels or not (is_whole_cells and fits):
        raise RequestError(f"the tower makes no {num_tokens} tokens of {width} x {height} pixels")


def _check_question(card: ModelCard, request: Request) -> None:
    question = request.question
    if not question:
        return
    if request.spans:
        raise RequestError("a decision cannot be asked about an image or a clip", "images")
    if question.tokens:
        check_tokens(card, question.tokens, "question")
    elif not 2 <= question.options <= len(card.codes):
        raise RequestError(f"a question takes 2 to {len(card.codes)} options here, not {question.options}")
    elif card.question_context and len(request.prompt) > card.question_context:
        length = len(request.prompt)
        message = f"the decision head reads {card.question_context} tokens, but the prompt has {length}"
        raise RequestError(message, code="context_length_exceeded")


def _check_lens(card: ModelCard, request: Request) -> None:
    # Such a span is one step, and each watched layer of each position costs as much as a token.
    images = [span for span in request.spans if not isinstance(request.media[span.digest], Clip)]
    has_blocks = bool(images) and card.require_tower("images").two_way != "none"
    if watch := request.watch:
        card.require_lens("lens").check_watch(watch)
        check_tokens(card, [token for forms in watch.pinned for token in forms], "lens")
        if has_blocks and watch.first_position < (end := images[-1].stop):
            raise RequestError(
                f"the lens can watch this model only after its images, from position {end}", "lens"
            )
    if request.workspace_off:
        card.require_lens("workspace_off").check_workspace(request.workspace_off)
        if request.guidance or request.question or has_blocks:
            message = "workspace_off cannot be combined with guidance, a decision, or images in this model"
            raise RequestError(message, "workspace_off")
    if interventions := request.interventions:
        card.require_lens("interventions").check_interventions(interventions)
        check_tokens(card, [token for each in interventions for token in each.tokens], "interventions")


def _check_grammar(card: ModelCard, request: Request) -> None:
    if not request.grammar:
        return
    if not card.stop_tokens:
        raise RequestError("this model has no stop token, so it cannot end a structured reply")
    for name in ("ignore_eos", "min_tokens"):
        if getattr(request, name):
            raise RequestError(f"{name} cannot be combined with structured output or tools", name)
