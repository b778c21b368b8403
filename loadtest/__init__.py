"""Load tests and benchmarks. They are run from a checkout, and are not part of the package."""

import sys

SERVE = sys.executable, "-m", "serve_app.cli", "serve"
