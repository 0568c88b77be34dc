"""Warn when a prompt is longer than a text encoder takes, and quote what is left out."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from offload_disk.errors import OffloadWarning
from offload_disk.integrations.methods import intercepted_by_subclass

_MOST_QUOTED = 300  # characters
_OWN_NOTICES = re.compile("input was truncated because|Token indices sequence length is longer")  # of some pipelines


@contextmanager
def warning_of_cut_prompts(pipe: Any, max_sequence_length: int | None) -> Iterator[None]:
    """Watches the tokenizers, since only the pipeline knows the template around the prompt and each encoder's limit."""
    from transformers import PreTrainedTokenizerBase

    said: set[str] = set()
    # Some pipelines drop the template's first tokens after encoding, and then cut the rest again.
    template_length = getattr(pipe, "prompt_template_encode_start_idx", None)
    second_limit = template_length + max_sequence_length if template_length and max_sequence_length else None

    def tokenize(encoder: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("truncation") not in (None, False, "do_not_truncate"):
            limit = kwargs.get("max_length") or call.__self__.model_max_length
            limit = min(limit, second_limit or limit)
            texts = args[0] if args else kwargs.get("text")
            for text in texts if isinstance(texts, list) else [texts]:
                rest = _left_out(call, text, limit, kwargs.get("add_special_tokens", True))
                message = f'The prompt is too long for the {limit} tokens of the {encoder}, which leaves out "{rest}".'
                if rest and message not in said:
                    said.add(message)
                    warnings.warn(message, OffloadWarning, stacklevel=1)
        return call(*args, **kwargs)

    def is_news(record: logging.LogRecord) -> bool:
        """A pipeline's own notice stays if it cuts the prompt in a way that the tokenizers do not show."""
        return not said or _OWN_NOTICES.search(str(record.msg)) is None

    # A processor holds a tokenizer, which may also be a component by itself.
    found = ((getattr(component, "tokenizer", component), name) for name, component in pipe.components.items())
    tokenizers = {tokenizer: name for tokenizer, name in found if isinstance(tokenizer, PreTrainedTokenizerBase)}
    with ExitStack() as stack:
        for tokenizer, name in tokenizers.items():
            encoder = name.replace("tokenizer", "text_encoder")
            encoder = encoder if encoder != name and encoder in pipe.components else "text encoder"
            stack.enter_context(intercepted_by_subclass(tokenizer, "__call__", partial(tokenize, encoder)))
        for handler in (*logging.getLogger("diffusers").handlers, *logging.getLogger("transformers").handlers):
            handler.addFilter(is_news)
            stack.callback(handler.removeFilter, is_news)
        yield


def _left_out(call: Any, text: Any, limit: int, adds_special_tokens: bool) -> str:
    """`call` is a tokenizer's bound `__call__`."""
    if not isinstance(text, str):
        return ""
    tokenizer = call.__self__
    ids = call(text, add_special_tokens=False, verbose=False)["input_ids"]
    excess = len(ids) - limit + (tokenizer.num_special_tokens_to_add() if adds_special_tokens else 0)
    if excess <= 0:
        return ""
    rest = tokenizer.decode(
        ids[:excess] if tokenizer.truncation_side == "left" else ids[-excess:], skip_special_tokens=True
    )
    rest = " ".join(rest.split())
    return rest if len(rest) <= _MOST_QUOTED else f"{rest[: _MOST_QUOTED // 2]} ... {rest[-_MOST_QUOTED // 2 :]}"
