"""Ollama's protocol. Each route only translates to and from `core`."""

from fastapi import APIRouter

from serve_app.api.ollama import chat, embeddings, models

PATH = "/api"

routes = APIRouter(prefix=PATH)
for _module in (chat, embeddings, models):
    routes.include_router(_module.routes)
