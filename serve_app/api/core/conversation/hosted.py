"""What another service's own tools have left in a history.

There are dozens of kinds, and each release of an SDK adds some. So none is known by name: a call is shown as
a call, and a result as the JSON that it came in, less what no model could read.
"""

import json
from typing import Any

NOT_SHOWN = "(left out, because it cannot be read)"

_BOOKKEEPING = {"id", "call_id", "status", "cache_control", "caller", "signature", "fingerprint"}


def readable_json(fields: Any) -> str:
    if isinstance(fields, dict):
        fields = {key: value for key, value in fields.items() if key not in _BOOKKEEPING}
    return json.dumps(_readable(fields), ensure_ascii=False)


def _readable(value: Any) -> Any:
    match value:
        case {"type": "base64"}:
            return NOT_SHOWN
        case dict():
            return {
                key: NOT_SHOWN if key.startswith("encrypted_") else _readable(each)
                for key, each in value.items()
                if each is not None
            }
        case list():
            return list(map(_readable, value))
        case str() if value.startswith("data:") and ";base64," in value[:100]:
            return NOT_SHOWN
    return value
