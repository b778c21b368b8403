"""The fields of a transcription's form, which all arrive as text."""

from typing import ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from gemma_engine.errors import RequestError
from serve_app.api.core.schema import SamplingBody

# Clients send ISO 639-1's codes, and a model is asked by name.
_CODES = """
af=Afrikaans ar=Arabic bg=Bulgarian bn=Bengali ca=Catalan cs=Czech cy=Welsh da=Danish de=German el=Greek
en=English es=Spanish et=Estonian fa=Persian fi=Finnish fr=French gu=Gujarati he=Hebrew hi=Hindi hr=Croatian
hu=Hungarian id=Indonesian is=Icelandic it=Italian ja=Japanese kn=Kannada ko=Korean lt=Lithuanian lv=Latvian
ml=Malayalam mr=Marathi ms=Malay nb=Norwegian nl=Dutch no=Norwegian pl=Polish pt=Portuguese ro=Romanian
ru=Russian sk=Slovak sl=Slovenian sr=Serbian sv=Swedish sw=Swahili ta=Tamil te=Telugu th=Thai tl=Tagalog
tr=Turkish uk=Ukrainian ur=Urdu vi=Vietnamese zh=Chinese
"""
_LANGUAGES = dict(pair.split("=") for pair in _CODES.split())


class TranscriptionForm(SamplingBody):
    model_config = ConfigDict(strict=False)
    unsupported: ClassVar = {
        "timestamp_granularities[]": ("segment",),
        "include[]": (),
        "known_speaker_names[]": (),
    }

    language: str = Field("", max_length=40)
    prompt: str = Field("", max_length=4096)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: float | None = Field(0, ge=0, le=2)
    max_tokens: int | None = Field(None, ge=1)  # of each piece

    @property
    def language_name(self) -> str | None:
        """A name, or a code that is not known here, is passed on as it is."""
        code = self.language.lower().replace("_", "-").partition("-")[0]
        return None if code in ("", "auto") else _LANGUAGES.get(code, self.language)

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.stream and self.response_format not in ("json", "text"):
            raise RequestError(f"{self.response_format} cannot be streamed: leave out stream", "stream")
        return self
