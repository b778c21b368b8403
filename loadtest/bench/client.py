"""One call to a running service."""

import json
import time
import urllib.request
from typing import Any


def call(url: str, body: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """The reply, and the seconds that it took."""
    start = time.perf_counter()
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response), time.perf_counter() - start
