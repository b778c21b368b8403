import pytest

from gemma_engine import Engine
from serve_app.cli import main
from tests.goldens import FOLDER


@pytest.fixture(scope="package")
def model(tiny_model):
    return tiny_model("gemma-27b-like")


@pytest.fixture(scope="package")
def lens_file(model, tmp_path_factory):
    """transformer-lens's fit of layers 4, 10 and 11."""
    path = tmp_path_factory.mktemp("lens") / "lens.safetensors"
    assert main(["lens", "import", str(FOLDER / "lens.pt"), "--model", str(model), "-o", str(path)]) == 0
    return path


@pytest.fixture(scope="package")
def tiny(model, lens_file):
    return Engine.load(model, lens=str(lens_file))
