"""Option probabilities from one prefill: one scorer, in the dialects of two clients."""

from fastapi import APIRouter

from serve_app.api.decisions import openai_route, systemone_route

routes = APIRouter()
routes.include_router(openai_route.routes)
routes.include_router(systemone_route.routes)
