"""Finds the token with which a response completes a stop string, for both engines."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from galley.sampler.engine import Request


class StopStrings:
    """Reads responses as text. It loads the tokenizer when a request first has stop strings."""

    def __init__(self, model_folder: Path) -> None:
        self._folder = model_folder

    def end_response(self, request: Request, drawn: Sequence[int]) -> bool:
        """Returns True if the last drawn token completes a stop string, given that none before did.

        The response begins with the tokens that the request drew before it was preempted.
        """
        if not (stop := request.params.stop):
            return False
        earlier = request.prompt[len(request.prompt) - request.resumed_tokens :]
        # A token has a byte at least, unless it only pads the vocabulary. One more is read because
        # some tokenizers drop a text's first space.
        count = 1 + max(len(string.encode(errors="surrogatepass")) for string in stop)
        backwards = filter(self._tokenizer.id_to_token, chain(reversed(drawn), reversed(earlier)))
        last = [*islice(backwards, count)][::-1]
        # The last tokens may begin inside a character, so the whole response decides.
        return self._hold(last, stop) and self._hold([*earlier, *drawn], stop)

    def _hold(self, tokens: list[int], stop: Sequence[str]) -> bool:
        text = self._tokenizer.decode(tokens, skip_special_tokens=False)
        return any(string in text for string in stop)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        wrapper = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        return wrapper.backend_tokenizer
