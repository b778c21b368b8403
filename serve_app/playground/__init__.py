"""The web page at `/`. Its files hold no data, so they need no API key; what they call does."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

routes = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {file.name: file for file in (files(__name__) / "static").iterdir()}
_HEADERS = {
    # Nothing from outside, and no inline script: a second guard for text that came from a model.
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

PATHS = ("/", *(f"/playground/{name}" for name in _FILES))


@routes.api_route("/", methods=["GET", "HEAD"])  # by the second, Ollama's clients see that a server is there
async def page() -> Response:
    return await asset("index.html")


@routes.get("/playground/{name}")
async def asset(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response(_FILES[name].read_bytes(), headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])
