"""Generates the requests of a benchmark."""

from dataclasses import dataclass
from random import Random

from roundhouse.api.names import Object

# The words are short and common, so that most tokenizers make one token of each.
_TEXT = """
air apple arm baby bag ball bank bed bell bird boat book box boy bread bridge cake car cat chair child city
clock cloud coat cup day desk dog door dream egg eye farm field fire fish flag floor food forest friend game
garden gate girl glass gold grass hand hat hill horse house ice island key king lake leaf letter light map
market milk money moon morning mountain music night ocean paper park picture queen rain ring river road rock
roof room salt sand school sea ship shop sky snow song star stone storm street summer sun table tea tower town
train tree village voice wall water wheel wind window winter wood
"""
_WORDS = _TEXT.split()


@dataclass(frozen=True)
class Workload:
    """The size of a benchmark: the requests for each model, how many run at once, and their length."""

    runs: int
    concurrency: int
    prompt_words: int
    max_tokens: int

    def request_body(self, model: str, random: Random) -> Object:
        """Build a chat request with a random prompt.

        Prompts differ from their first token on, so a prefix cache can hold only the chat template.
        """
        words = " ".join(random.choices(_WORDS, k=self.prompt_words))
        prompt = f"{random.getrandbits(32):08x} {words}\n\nWrite a very long story that uses these words."
        messages = [{"role": "user", "content": prompt}]
        return {"model": model, "messages": messages, "max_tokens": self.max_tokens}
