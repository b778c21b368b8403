"""How a family or a tower says where its tensors are in a file."""

from typing import Literal, NamedTuple

Format = Literal["hf", "gguf", "orbax"]


class TensorNames(NamedTuple):
    """What each format calls one tensor, with {} for its layer.

    a|b                  the first of them that a file has, in the right shape
    a[1]                 the second piece of a matrix that joins several
    a[1 of each head]    the same, of one that joins two head by head
    a@1,0                that place in a stack
    a:ndh>nhd            with its axes moved so
    a:chw                with a patch's channels first
    """

    hf: str  # less the wrappers, such as "model." and "vision_tower."
    gguf: str
    orbax: str = ""
