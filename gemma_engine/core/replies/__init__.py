"""A request inside the engine. Its reply says which sequences it needs, and reads their outputs."""

from gemma_engine.core.loaded_model import LoadedModel
from gemma_engine.core.replies.ablated import AblatedReply
from gemma_engine.core.replies.base import Reply
from gemma_engine.core.replies.decision import DecisionReply
from gemma_engine.core.replies.embedding import EmbeddingReply
from gemma_engine.core.replies.guided import GuidedReply
from gemma_engine.core.replies.text import TextReply
from gemma_engine.types import Request


def make_reply(request: Request, model: LoadedModel) -> Reply:
    """With a grammar or with edits, this may take seconds. Any thread may call it."""
    if request.embeds:
        return EmbeddingReply(request, model)
    if request.question:
        return DecisionReply(request, model)
    if request.workspace_off:
        return AblatedReply(request, model)
    if request.guidance:
        return GuidedReply(request, model)
    return TextReply(request, model)
