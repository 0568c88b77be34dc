"""Warn when a prompt is longer than a text encoder takes, and quote what is left out."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from offload_disk.integrations.methods import intercepted_by_subclass

_MOST_QUOTED = 300  # characters
_IMAGE_TOKEN = "<|image_pad|>"  # a pipeline that shows its encoder an image keeps all tokens
_OWN_NOTICES = re.compile("input was truncated because|Token indices sequence length is longer")  # of some pipelines


@dataclass
class _Report:
    """Of one generation."""

    warn: Callable[[str], None]
    own_limit: int | None  # some pipelines cut the tokens or their embeddings themselves
    has_warned: bool = False


_report: ContextVar[_Report | None] = ContextVar("report", default=None)


@contextmanager
def reporting_cut_prompts(pipe: Any, max_sequence_length: int | None, warn: Callable[[str], None]) -> Iterator[None]:
    """For one generation, in its own thread, inside `watching_tokenizers`."""
    template_length = getattr(pipe, "prompt_template_encode_start_idx", None)
    if max_sequence_length is None:
        own_limit = getattr(pipe, "max_sequence_length", None)
    else:  # which counts after the template's first tokens. A pipeline with several templates has a dict here.
        own_limit = template_length + max_sequence_length if isinstance(template_length, int) else None
    token = _report.set(_Report(warn, own_limit))
    try:
        yield
    finally:
        _report.reset(token)


@contextmanager
def watching_tokenizers(pipe: Any) -> Iterator[None]:
    """Only the pipeline knows the template around the prompt, and each encoder's limit."""
    from transformers import PreTrainedTokenizerBase

    def tokenize(encoder: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if report := _report.get():
            truncates = kwargs.get("truncation") not in (None, False, "do_not_truncate")
            asked = (kwargs.get("max_length") or call.__self__.model_max_length) if truncates else None
            texts = args[0] if args else kwargs.get("text")
            for text in texts if isinstance(texts, list) else [texts]:
                limit = min(filter(None, (asked, _IMAGE_TOKEN not in str(text) and report.own_limit)), default=None)
                if limit and (rest := _left_out(call, text, limit, kwargs.get("add_special_tokens", True))):
                    report.has_warned = True
                    problem = f"The prompt is too long for the {limit} tokens of the {encoder}"
                    report.warn(f'{problem}, which leaves out "{rest}".')
        return call(*args, **kwargs)

    def is_news(record: logging.LogRecord) -> bool:
        """A pipeline's own notice stays if it cuts the prompt in a way that the tokenizers do not show."""
        report = _report.get()
        return report is None or not report.has_warned or _OWN_NOTICES.search(str(record.msg)) is None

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
