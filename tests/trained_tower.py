"""The one trained model with a tower that needs no licence, and what it is asked."""

from tests.pictures import disc, sign

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def trained_chats():
    """As `tiny_towers.chats`. The strip is so thin that it takes only four tiles."""
    return {
        "word": ("auto", [[sign("HARBOUR", (1000, 200)), "What word is written here?"]]),
        "colour": ("low", [["What colour is the circle?", disc("green")]]),
        "history": (
            "low",
            [[disc("red"), "What colour is it?"], ["Red."], [sign("LEMON"), "What does this one say?"]],
        ),
    }
