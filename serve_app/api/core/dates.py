"""The date that a chat template tells the model."""

from datetime import date

from fastapi import Request


def today_for(request: Request, pinned: date | None = None) -> date:
    """Ask once for a request, so that all its prompts agree, even at midnight."""
    return pinned or request.app.state.fleet.roster.settings.today or date.today()
