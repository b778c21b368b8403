"""Routes of no protocol's: the tokenizer, the lens, reranking, a dialect of decisions, and monitoring."""

from fastapi import APIRouter

from serve_app.api.extensions import lens, monitoring, rerank, systemone, tokens

routes = APIRouter()
for _module in (lens, monitoring, rerank, systemone, tokens):
    routes.include_router(_module.routes)
