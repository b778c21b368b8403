import pickle
import shutil
import subprocess
import sys
import zipfile

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from gemma_engine import Engine, ModelError
from gemma_engine.lens import fit
from gemma_engine.lens.differentiator import Differentiator
from gemma_engine.lens.file import model_digest, open_lens
from gemma_engine.loading import load_weights, open_checkpoint
from serve_app.cli import main
from tests.goldens import FOLDER, load_golden

TEXTS = [tuple(text) for text in load_golden("lens")["fitted_texts"]]


@pytest.fixture(scope="module")
def checkpoint(model):
    return open_checkpoint(str(model))


@pytest.fixture(scope="module")
def fitted(checkpoint, tmp_path_factory):
    progress = tmp_path_factory.mktemp("fit") / "progress"
    return fit.Fit(checkpoint.architecture, load_weights(checkpoint, "auto"), TEXTS, 4, progress).run(int)


def test_the_fit_matches_transformer_lens(fitted, lens_file):
    theirs = load_file(lens_file)
    assert list(fitted) == list(range(4, 12))
    for layer in (4, 10, 11):
        # Theirs is rounded to float16.
        np.testing.assert_allclose(fitted[layer], theirs[f"J.{layer}"], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_j_times_x_is_the_mean_forward_derivative(checkpoint):
    model = Differentiator(checkpoint.architecture, load_weights(checkpoint, "auto").arrays)
    outputs, x = model.outputs(TEXTS[1]), np.random.default_rng(0).standard_normal(96, np.float32)

    start = outputs.states[10]

    def layer(h, index):
        return model._layer(
            checkpoint.config.layers[index], model._weights, index, outputs.tokens, start._replace(x=h)
        ).x

    tangent = np.zeros_like(start.x)
    tangent[16:-1] = x
    _, change = jax.jvp(lambda h: layer(layer(h, 11), 12), [start.x], [tangent])
    np.testing.assert_allclose(model.rows(outputs, range(96), 10)[0] @ x, change[16:-1].mean(0), atol=1e-4)


@pytest.mark.parametrize("name", ["gemma-e2b-like", "gemma-26b-like"])
@pytest.mark.slow
def test_jacobians_pass_through_shared_keys_and_experts_as_in_pytorch(tiny_model, name):
    checkpoint = open_checkpoint(str(tiny_model(name)))
    model = Differentiator(checkpoint.architecture, load_weights(checkpoint, "auto").arrays)
    rows = model.rows(model.outputs(load_golden("gemma-e2b-like")["tokens"][:64]), range(2), 0)
    np.testing.assert_allclose(rows[0, 0], load_golden("gemma4")["jacobian_rows"][name], atol=5e-5)


def test_texts_are_spread_over_the_file_and_never_overlap(checkpoint):
    corpus = "".join(f" {number:04}" for number in range(1000))
    spread = [checkpoint.tokenizer.decode(text) for text in fit.cut_texts(checkpoint.tokenizer, corpus, 4)]
    assert [text[:10] for text in spread] == ["<bos> 0000", "<bos> 0250", "<bos> 0500", "<bos> 0750"]
    all_of_it = fit.cut_texts(checkpoint.tokenizer, corpus, 100)
    assert "".join(checkpoint.tokenizer.decode(text[1:]) for text in all_of_it) == corpus[: 39 * 127]


def test_a_killed_fit_resumes_to_the_same_lens(model, tmp_path, capsys):
    def command(name, texts=2):
        settings = [
            "--text",
            FOLDER / "text.txt",
            "--max-texts",
            texts,
            "--first-layer",
            10,
            "-o",
            tmp_path / name,
        ]
        return list(map(str, ["lens", "fit", "--model", model, *settings]))

    dying = f"""
import os
from gemma_engine.lens import fit
from serve_app.cli import main
rows, calls, fit.SAVE_EVERY_S = fit.Differentiator.rows, iter(range(9)), 0
fit.Differentiator.rows = lambda *arguments: rows(*arguments) if next(calls) < 4 else os.kill(os.getpid(), 9)
fit.time = type("Clock", (), {{"monotonic": lambda: 0}})
main({command("killed")})
"""
    assert subprocess.run([sys.executable, "-c", dying], capture_output=True).returncode == -9
    assert main(command("killed", texts=3)) == 1
    assert "not the progress of a fit with this model, text and settings" in capsys.readouterr().err
    with safe_open(tmp_path / "killed.partial", "numpy") as progress:
        assert progress.metadata()["done"] == "128"
    assert main(command("killed")) == main(command("whole")) == 0
    assert "192/192" in capsys.readouterr().err
    resumed, whole = load_file(tmp_path / "killed"), load_file(tmp_path / "whole")
    np.testing.assert_allclose(resumed["J.10"], whole["J.10"], atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["killed", "whole"]


@pytest.mark.parametrize(
    ("name", "job"),
    [
        ("gemma-27b-like", "821167d0ef75997dd69a2acad743e4daa49240f1e1a968ea071bc08454f53f46"),
        ("llama3", "8bbdad565abe2bcbd253be18ec57667e39ab738044ed66211ca975dc6b1fec17"),
        ("qwen3", "987a088b6ed5c5efdb9ec9352bd8f6ec5b4525d65e4e16275c9aa99bc0f22bca"),
    ],
)
def test_a_fit_that_version_1_left_unfinished_is_resumed(tiny_model, tmp_path, name, job):
    """Each `job` is what the first release wrote for these settings."""
    checkpoint = open_checkpoint(str(tiny_model(name)))
    config, weights = checkpoint.config, load_weights(checkpoint, "auto")
    sums = np.ones((len(config.layers) - 2, config.width, config.width), np.float32)
    save_file({"sums": sums}, tmp_path / "progress", {"job": job, "done": "64"})
    assert fit.Fit(checkpoint.architecture, weights, [tuple(range(20))], 1, tmp_path / "progress").done == 64


def test_the_file_names_its_format_and_model(lens_file, model, checkpoint):
    with safe_open(lens_file, "numpy") as file:
        facts = file.metadata()
    assert facts.pop("model_digest") == model_digest(checkpoint)
    assert facts == {"format": "gemma-serve-lens", "version": "1", "model": model.name, "texts": "2"}


def test_a_file_of_version_1_opens(checkpoint, tmp_path):
    facts = {"format": "gemma-serve-lens", "version": "1", "model": "tiny", "texts": "7"}
    facts["model_digest"] = "731539147284b3360311dc6a42bcab19"
    save_file(
        {"J.3": np.eye(96, dtype=np.float16), "J.11": np.ones((96, 96), np.float32)}, tmp_path / "v1", facts
    )
    lens = open_lens(tmp_path / "v1", checkpoint)
    assert (lens.model, lens.texts, lens.layers) == ("tiny", 7, (3, 11))
    assert [matrix.sum() for matrix in lens.matrices()] == [96, 96 * 96]

    save_file({"J.3": np.eye(96)}, tmp_path / "v2", facts | {"version": "2"})
    with pytest.raises(ModelError, match=r"version 2 .* Upgrade"):
        open_lens(tmp_path / "v2", checkpoint)


def test_a_lens_is_refused_by_another_model_of_the_same_shape(model, lens_file, tmp_path):
    tuned = shutil.copytree(model, tmp_path / "tuned")
    assert open_lens(lens_file, open_checkpoint(str(tuned))).layers == (4, 10, 11)
    weights = load_file(tuned / "model.safetensors")
    weights["language_model.model.norm.weight"] *= 1.01
    save_file(weights, tuned / "model.safetensors")
    with pytest.raises(ModelError, match=f"is a lens for {model.name}, and .*tuned is another model"):
        Engine.load(tuned, lens=str(lens_file))


def test_every_format_and_precision_of_a_model_takes_the_same_lens(test_models):
    forms = [path for path in test_models.iterdir() if path.name.startswith("gemma-3-270m")]
    assert len(forms) >= 5
    assert len({model_digest(open_checkpoint(str(path))) for path in forms}) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent", "Cannot read"), ("lens.pt", "lens import"), ("model.safetensors", "not a lens file")],
)
def test_what_is_no_lens_is_refused(checkpoint, model, name, message):
    with pytest.raises(ModelError, match=message):
        open_lens((FOLDER if name == "lens.pt" else model) / name, checkpoint)


def test_importing_runs_no_code(model, tmp_path, capsys):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "it ran"), "w")

    with zipfile.ZipFile(tmp_path / "bad.pt", "w") as archive:
        archive.writestr("bad/data.pkl", pickle.dumps({"J": Payload()}))
    assert (
        main(["lens", "import", str(tmp_path / "bad.pt"), "--model", str(model), "-o", str(tmp_path / "o")])
        == 1
    )
    assert "open, which is never run" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["bad.pt"]


def test_import_refuses_cut_files_other_shapes_and_overwriting(
    model, tiny_model, lens_file, tmp_path, capsys
):
    whole, cut, new = FOLDER / "lens.pt", tmp_path / "cut.pt", tmp_path / "new"
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(cut, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name)[: -2 if "/data/" in name else None])
    for source, owner, output, message in [
        (cut, model, new, "does not match its storage"),
        (whole, tiny_model("qwen3"), new, "a lens for another model"),
        (whole, model, lens_file, "exists already"),
        (whole, model, tmp_path / "no" / "folder", "Cannot write"),
        ("./no/such/lens.pt", model, new, "There is no file"),
        (tmp_path / "absent.pt", model, new, "There is no file"),
    ]:
        assert main(["lens", "import", str(source), "--model", str(owner), "-o", str(output)]) == 1
        assert message in capsys.readouterr().err


def test_import_from_the_hub(model, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *names: asked.append(names) or FOLDER / "lens.pt"
    )
    monkeypatch.setattr("serve_app.cli.lens.fetch", lambda _: str(model))
    assert main(["lens", "import", "--model", "4b", "-o", str(tmp_path / "a")]) == 0
    assert main(["lens", "import", "owner/name/in/it.pt", "--model", "4b", "-o", str(tmp_path / "b")]) == 0
    assert asked == [
        (
            "neuronpedia/jacobian-lens",
            "gemma-3-4b-it/jlens/Salesforce-wikitext/gemma-3-4b-it_jacobian_lens.pt",
        ),
        ("owner/name", "in/it.pt"),
    ]
