"""What callers are told about a model's lens, and which requests it can serve. Needs no JAX."""

from collections.abc import Sequence
from dataclasses import dataclass

from gemma_engine.errors import RequestError
from gemma_engine.types import MAX_INTERVENTIONS, WORKSPACE_TOKENS, Intervention, Watch, WorkspaceOff


@dataclass(frozen=True)
class LensCard:
    """What can be watched and edited in a loaded model."""

    num_layers: int
    band: tuple[int, int]  # the first and last layer where edits act best
    jacobian_layers: tuple[int, ...] = ()  # empty unless a Jacobian lens is loaded
    jacobian_model: str = ""
    jacobian_texts: int = 0

    def check_layers(self, layers: Sequence[int], jacobian: bool, param: str) -> None:
        if jacobian and not self.jacobian_layers:
            raise RequestError(
                'no Jacobian lens is loaded: ask for the "logit" lens, or make one with '
                "`gemma-serve lens fit` or `gemma-serve lens import` and start the service with --lens FILE",
                param,
            )
        if not layers or len(set(layers)) < len(layers):
            raise RequestError(f"{param} needs one or more layers, each named once", param)
        for layer in layers:
            if not 0 <= layer < self.num_layers:
                raise RequestError(
                    f"there is no layer {layer}: choose from 0 to {self.num_layers - 1}", param
                )
            if jacobian and layer not in self.jacobian_layers:
                fitted = ", ".join(map(str, self.jacobian_layers))
                message = f'the Jacobian lens lacks layer {layer}: choose from {fitted}, or the "logit" lens'
                raise RequestError(message, param)

    def check_watch(self, watch: Watch) -> None:
        self.check_layers(watch.layers, watch.jacobian, "lens")
        if watch.first_position < 0 or watch.top_k < 0 or not all(watch.pinned):
            raise RequestError("the lens has a negative count, or a pinned word with no token", "lens")

    def check_workspace(self, off: WorkspaceOff) -> None:
        self.check_layers(off.layers, off.jacobian, "workspace_off")
        if not (0 <= off.strongest <= WORKSPACE_TOKENS and 0 <= off.spared <= 2 * WORKSPACE_TOKENS):
            message = f"workspace_off removes up to {WORKSPACE_TOKENS} tokens, and spares up to twice as many"
            raise RequestError(message, "workspace_off")

    def check_interventions(self, interventions: Sequence[Intervention]) -> None:
        param = "interventions"
        if len(interventions) > MAX_INTERVENTIONS:
            raise RequestError(f"a request may have at most {MAX_INTERVENTIONS} interventions", param)
        for each in interventions:
            self.check_layers(each.layers, each.jacobian, param)
            if len(each.tokens) != (2 if each.kind == "swap" else 1):
                needs = "a source and a target" if each.kind == "swap" else "one word: a source or a target"
                raise RequestError(f"{each.kind} needs {needs}", param)
