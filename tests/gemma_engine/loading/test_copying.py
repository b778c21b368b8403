"""A copy must open with nothing but what is in its folder."""

from gemma_engine.loading.copying import Copy
from gemma_engine.text.loading import tokenizer_files


def test_an_orbax_folder_takes_along_the_tokenizer_beside_it(tmp_path):
    source = tmp_path / "download" / "gemma"
    source.mkdir(parents=True)
    for file in (source / "_METADATA", source.parent / "tokenizer.model", source.parent / "other"):
        file.write_text(file.name)
    copy = Copy(source, tmp_path / "stick")
    copy.make(int)
    copied = {path for path in (tmp_path / "stick").rglob("*") if path.is_file()}
    assert copied == {copy.place / "_METADATA", tokenizer_files(copy.place.parent)[0]}
