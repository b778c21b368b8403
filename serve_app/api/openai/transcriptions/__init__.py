"""POST /v1/audio/transcriptions. A recording is cut at pauses, and its pieces run as one batch."""

from datetime import date
from functools import partial

from fastapi import APIRouter, Request, Response

from gemma_engine.core.card import ModelCard
from gemma_engine.errors import RequestError
from gemma_engine.models import HEARINGS
from gemma_engine.types import Sound
from serve_app.api.core.admission import Admission, admission_of
from serve_app.api.core.body import documented
from serve_app.api.core.choice import Choice
from serve_app.api.core.conversation.content import Content
from serve_app.api.core.conversation.prompt import chat_prompt
from serve_app.api.core.conversation.turns import Conversation, Turn
from serve_app.api.core.dates import today_for
from serve_app.api.core.form import MULTIPART, read_form
from serve_app.api.core.generating import GeneratingResponse
from serve_app.api.core.models import queue_for
from serve_app.api.core.options import Options, sampling_options
from serve_app.api.core.requests import make_requests
from serve_app.api.openai.transcriptions.reply import TranscriptTranslator
from serve_app.api.openai.transcriptions.schemas import TranscriptionForm
from serve_app.media import decoders
from serve_app.media.recordings import Piece, read_recording
from serve_app.media.sandbox import MediaError

PATH = "/v1/audio/transcriptions"
MAX_MINUTES = 180
PIECE_TOKENS = 600  # for 30 s: several times what the quickest speaker needs

routes = APIRouter()


@routes.post(PATH, openapi_extra=documented(TranscriptionForm, MULTIPART))
async def transcribe(request: Request) -> Response:
    form, file = await read_form(request, TranscriptionForm)
    model = await queue_for(request, form)
    card = model.card
    hearing = HEARINGS[card.require_audio_tower("model").kind]
    admission = admission_of(request)
    try:
        read = partial(read_recording, file, MAX_MINUTES, admission.hold)
        pieces = await admission.run(read, is_long=True, size=decoders.MEMORY_BYTES + len(file))
    except MediaError as error:
        raise RequestError(f"the file {error}", "file", error.code) from None
    admission.release(len(file))

    asked = hearing.transcription_request(form.language_name)
    if form.prompt:
        asked += (
            f"\n* These words came earlier, and show how names are spelt. Do not repeat them: {form.prompt}"
        )
    heard = [piece for piece in pieces if not piece.is_silent]  # of silence, a model makes up words
    options = sampling_options(form, request, max_tokens=form.max_tokens or PIECE_TOKENS)
    prepare = partial(_choices, admission, card, asked, heard, options, today_for(request, form.today))
    choices = await admission.run(prepare, is_long=True, size=0)
    return GeneratingResponse(model, choices, TranscriptTranslator(form, heard, pieces[-1].end_s), form)


def _choices(
    admission: Admission, card: ModelCard, asked: str, pieces: list[Piece], options: Options, today: date
) -> list[Choice]:
    choices = []
    for piece in pieces:
        content = Content.of([asked, Sound((piece.clip,))])
        turn = Turn("user", content.text, attachments=content.attachments)
        conversation = Conversation([turn], thinking=False, param="file", today=today)
        prompt = chat_prompt(card, conversation, None, options.cache_scope)
        admission.hold_tokens(len(prompt.tokens))
        (request,) = make_requests(card, options, [prompt], None, None)
        choices.append(Choice(request, card, options, conversation))
    return choices
