"""OpenAI's protocol. Each route only translates to and from `core`."""

from fastapi import APIRouter

from serve_app.api.openai import chat, completions, decisions, embeddings, models, responses, transcriptions

routes = APIRouter()
for _module in (chat, completions, decisions, embeddings, models, responses, transcriptions):
    routes.include_router(_module.routes)
