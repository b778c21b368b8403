"""What a GGUF file's name says: is it a model, a tower or a drafter, and whose?

Publishers keep all of these in one repository. A name here is a path from that, or from a folder like it.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

Role = Literal["model", "tower", "drafter", "other"]

COMPANIONS: tuple[Role, ...] = ("tower", "drafter")
PREFERRED_QUANTS = ("Q8_0", "Q4_0", "BF16", "F16", "Q4_K_M", "Q4_K_XL")

_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_QUANT = r"b?fp?(16|32)|[it]?q\d(_[a-z0-9]{1,3})*|mxfp4(_moe)?"
_NAMES_QUANT = re.compile(rf"(?<![a-z0-9])({_QUANT})(?![a-z0-9])")
# What differs between the names of one model's files.
_FILE_WORDS = re.compile(
    rf"(?<![a-z0-9])(mmproj|mtp|model|gguf|ud|i1|{_QUANT}|\d{{5}}-of-\d{{5}})(?![a-z0-9])|[-_. ]"
)
_OTHER_DRAFTERS = ("dflash-", "dspark-", "eagle3-")  # of kinds that are not run here


def split_parts(name: str) -> list[str]:
    """The names of all files of the model that this file belongs to."""
    if not (match := _SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{part + 1:05}-of-{count}.gguf" for part in range(int(count))] or [name]


def gguf_models(names: Collection[str]) -> list[str]:
    """The first file of each."""
    return _with_role(names, "model")


def choose_model(names: Collection[str], choice: str | None) -> str | None:
    """`choice` is a file or a quantisation. None if no model fits it, or several do."""
    if choice and choice.endswith(".gguf"):
        first = split_parts(choice)[0]
        return first if first in names else None
    models = gguf_models(names)
    for quant in [choice] if choice else PREFERRED_QUANTS:
        pattern = re.compile(rf"(^|[-._/]){re.escape(quant)}[-.]", re.IGNORECASE)
        matches = [model for model in models if pattern.search(model)]
        # Unsloth has both Q4_K_M and UD-Q4_K_M.
        plain = [model for model in matches if f"ud-{quant.lower()}" not in model.lower()]
        if matches := plain or matches:
            return matches[0] if len(matches) == 1 else None
    return models[0] if len(models) == 1 and not choice else None


def choose_tower(names: Collection[str], model: str) -> str | None:
    return _companion(names, model, "tower", ("bf16", "f16", "f32", "q8_0"))


def choose_drafter(names: Collection[str], model: str) -> str | None:
    """It is run at q8 at most, so a wider file would only be a longer download. Unsloth's plain one is q8."""
    return _companion(names, model, "drafter", ("q8_0", "", "bf16", "f16", "q4_0"))


def companions(names: Collection[str], file: str, roles: Collection[Role] = COMPANIONS) -> list[str]:
    """A tower or a drafter has none of its own."""
    if _role(PurePosixPath(file.lower())) in COMPANIONS:
        return []
    chosen = {"tower": choose_tower(names, file), "drafter": choose_drafter(names, file)}
    return [name for role, name in chosen.items() if name and role in roles]


def towers(names: Collection[str]) -> list[str]:
    return _with_role(names, "tower")


def list_folder(folder: Path) -> list[str]:
    """Its files, and those of the folders in which publishers keep a split model or the drafters."""
    names = []
    for child in folder.iterdir():
        is_part = child.is_dir() and not _stem(child.name)
        names += [f"{child.name}/{each.name}" for each in child.iterdir()] if is_part else [child.name]
    return sorted(names)


def published_folder(model: Path) -> Path:
    """Where its companions are: above a folder that is named for its quantisation, as BF16/ is."""
    is_in_part = _NAMES_QUANT.search(model.parent.name.lower()) and not _stem(model.parent.name)
    return model.parent.parent if is_in_part else model.parent


def _with_role(names: Collection[str], role: Role) -> list[str]:
    return sorted({split_parts(name)[0] for name in names if _role(PurePosixPath(name.lower())) == role})


def _role(path: PurePosixPath) -> Role:
    if path.suffix != ".gguf" or path.name.startswith((*_OTHER_DRAFTERS, "imatrix")):
        return "other"
    if path.stem.endswith("imatrix") and not _NAMES_QUANT.search(path.name):
        return "other"
    if "mmproj" in path.name:
        return "tower"
    # A whole model may have the word later in its name.
    return "drafter" if path.name.startswith("mtp-") or path.parent.name == "mtp" else "model"


def _companion(names: Collection[str], model: str, role: Role, quants: Sequence[str]) -> str | None:
    """Another fine-tune's would fit too. So their names must agree, unless there is no other model."""

    def rank(name: str) -> tuple[bool, int, str]:
        found = _NAMES_QUANT.search(PurePosixPath(name).name.lower())
        quant = found[0] if found else ""
        return not _stem(name), quants.index(quant) if quant in quants else len(quants), name

    own = _stem(model)
    is_alone = {_stem(name) for name in gguf_models(names)} == {own}
    stems = {name: _stem(name) for name in _with_role(names, role)}
    fitting = (name for name, stem in stems.items() if stem == own or (is_alone and stem in own))
    return min(fitting, key=rank, default=None)


def _stem(name: str) -> str:
    return _FILE_WORDS.sub("", PurePosixPath(name).name.lower())
