"""The definition that is served passes the audit, and none with anything planted in it does."""

import hashlib
import inspect
from pathlib import Path

import pytest

from gemma_engine.models import FAMILIES
from serve_app.cli import main

SOURCE = Path(inspect.getfile(FAMILIES["gemma3"].forward)).read_text()


def test_what_is_served_passes(tmp_path, capsys):
    assert main(["audit", "-o", str(copy := tmp_path / "copy.py")]) == 0
    printed = capsys.readouterr().out
    assert hashlib.sha256(SOURCE.encode()).hexdigest() in printed
    assert "*" not in printed and "import LayerSpec" in printed and "def forward" not in printed
    assert "post_ffn_norm" in SOURCE and "post_ffn_norm" not in copy.read_text()


@pytest.mark.parametrize(
    "planted",
    [
        "print(x)",
        "jax.debug.callback(len, x)",
        "x = jax.pure_callback(abs, x, x)",
        "secret = open('notes.txt').read()",
        "x = numpy.load('notes.npy')",
        "ctx.ops.progress()",
    ],
)
def test_anything_but_arithmetic_fails(tmp_path, capsys, planted):
    text = SOURCE.replace("from typing", "import jax\nimport numpy\nfrom typing")
    (file := tmp_path / "model.py").write_text(text)
    assert main(["audit", str(file)]) == 0
    file.write_text(text := text.replace("    given = ", f"    {planted}\n    given = "))
    assert main(["audit", str(file), "-o", str(tmp_path / "copy.py")]) == 1
    assert f"line {text.splitlines().index('    ' + planted) + 1}:" in capsys.readouterr().err
    assert not (tmp_path / "copy.py").exists()


def test_so_does_serving_other_code_than_the_private_lines(monkeypatch, capsys):
    monkeypatch.setattr(FAMILIES["gemma3"], "layer_weights", lambda width, spec: {})
    assert main(["audit"]) == 1
    assert "is served, but is not among the private lines" in capsys.readouterr().err
