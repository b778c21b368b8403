"""Other projects' files that tests read. They are fetched with pip, and neither installed nor committed."""

import subprocess
import sys
import zipfile
from pathlib import Path


def download_templates(folder):
    """The chat templates that trl ships, by name."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*pip, "--dest", folder, "trl==1.20.0"], check=True)
    with zipfile.ZipFile(next(folder.glob("trl-*.whl"))) as wheel:
        return {
            Path(name).stem: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".jinja")
        }
