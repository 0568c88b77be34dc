"""Long prompts and weights, for pipelines whose denoiser attends to each token of CLIP's encoders.

The pipeline's own `encode_prompt` encodes the prompt window by window, so its choice of layers, its learned tokens and
its way with an empty negative prompt all hold. The windows' embeddings are joined, and the pooled one is the first's. A
weight scales how far a token's embedding lies from that of the empty prompt at the same position.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import torch

from offload_disk.generation import limits
from offload_disk.generation.prompt_syntax import Fragment, fragments_of, without_syntax
from offload_disk.recipes.recipe import Recipe

Window = list[Fragment]

_SIDES = ("prompt", "negative_prompt")  # in the order of the embeddings that `encode_prompt` returns
_BLANK = " "  # has no token. For the empty text, a pipeline would give its second encoder the first one's prompt.
_WORD = re.compile(r"[^\s,]+,*|,+")


def follows_weights(recipe: Recipe) -> bool:
    """SD 3 has T5's tokens after CLIP's. FLUX and others take only the pooled embedding from CLIP."""
    method = getattr(recipe.pipeline.cls, "encode_prompt", None)
    if method is None or not {*_SIDES, "clip_skip"} <= inspect.signature(method).parameters.keys():
        return False
    encoders = {part.name for part in recipe.models if part.name.startswith("text_encoder")}
    clips = {part.name for part in recipe.models if part.cls.__name__.startswith("CLIPText")}
    return bool(clips) and encoders - {"text_encoder_3"} == clips


class ClipPrompts:
    """Intercepts `encode_prompt`. A prompt that fits one window and has no weights goes through untouched."""

    def __init__(self, pipe: Any) -> None:
        self.has_acted = False
        self._pipe = pipe
        suffixes = [suffix for suffix in ("", "_2") if getattr(pipe, f"text_encoder{suffix}", None) is not None]
        self._tokenizers = [getattr(pipe, f"tokenizer{suffix}") for suffix in suffixes]
        self._widths = [getattr(pipe, f"text_encoder{suffix}").config.hidden_size for suffix in suffixes]
        self._length = self._tokenizers[0].model_max_length
        self._room = self._length - self._tokenizers[0].num_special_tokens_to_add()
        self._counts = cache(self._count_tokens)

    def __call__(self, encode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        parameters = inspect.signature(encode).parameters
        given = dict(zip(parameters, args, strict=False)) | kwargs
        texts = {name: given[name] for side in _SIDES for name in (side, f"{side}_2") if given.get(name)}
        if not all(isinstance(text, str) for text in texts.values()) or all(map(self._is_plain, texts.values())):
            return encode(*args, **kwargs)
        self.has_acted = True
        for side in _SIDES if "prompt_3" in parameters else ():  # T5 reads all of it, without the weights
            given[f"{side}_3"] = without_syntax(given.get(f"{side}_3") or given.get(side) or "") or _BLANK
        is_guided = given.get("do_classifier_free_guidance", True)
        windows = {name: self._windows(text) for name, text in texts.items() if is_guided or "negative" not in name}
        count = max(map(len, windows.values()), default=1)
        calls = [{name: each[at] if at < len(each) else [] for name, each in windows.items()} for at in range(count)]

        def encoded(call: Mapping[str, Window]) -> Any:
            return encode(**given | {name: " ".join(word for word, _ in each) or _BLANK for name, each in call.items()})

        results, empty = list(map(encoded, calls)), cache(lambda: encoded({name: [] for name in windows}))
        first = list(results[0])
        for index, side in enumerate(_SIDES):
            if first[index] is not None:
                pieces = [result[index][:, : self._length] for result in results]
                for at, call in enumerate(calls):
                    weights = self._weights(call, side, pieces[at])
                    if weights is not None:
                        base = empty()[index][:, : self._length].float()
                        weighted = (base + weights * (pieces[at] - base)).to(pieces[at].dtype)
                        pieces[at] = torch.where(weights == 1, pieces[at], weighted)
                first[index] = torch.cat([*pieces, first[index][:, self._length :]], dim=1)
        return tuple(first)

    def _count_tokens(self, text: str) -> tuple[int, ...]:
        """For each encoder. A learned token may stand for several."""
        expand = getattr(self._pipe, "maybe_convert_prompt", lambda text, tokenizer: text)
        return tuple(
            len(each(expand(text, each), add_special_tokens=False, verbose=False)["input_ids"])
            for each in self._tokenizers
        )

    def _is_plain(self, text: str) -> bool:
        return without_syntax(text) == text and max(self._counts(text)) <= self._room

    def _windows(self, text: str) -> list[Window]:
        """They part between words. The last one that the limit allows takes all the rest, which the tokenizer cuts."""
        if self._is_plain(text):
            return [[Fragment(text, 1.0)]]
        windows: list[Window] = [[]]
        used: Sequence[int] = [0] * len(self._tokenizers)
        for fragment in fragments_of(text):
            for word in chain.from_iterable(map(self._fitting, _WORD.findall(fragment.text))):
                used = [sum(pair) for pair in zip(used, self._counts(word), strict=True)]
                if max(used) > self._room and windows[-1] and len(windows) < limits.PROMPT_WINDOWS:
                    windows.append([])
                    used = self._counts(word)
                windows[-1].append(Fragment(word, fragment.weight))
        return windows

    def _fitting(self, word: str) -> Iterator[str]:
        """Languages without spaces have words longer than a window."""
        if len(word) == 1 or max(self._counts(word)) <= self._room:
            yield word
        else:
            yield from self._fitting(word[: len(word) // 2])
            yield from self._fitting(word[len(word) // 2 :])

    def _weights(self, call: Mapping[str, Window], side: str, embeddings: torch.Tensor) -> torch.Tensor | None:
        """By token and feature, since the encoders' features lie side by side. None if all are 1."""
        weights, feature = torch.ones(embeddings.shape[1:]), 0
        for encoder, width in enumerate(self._widths):
            window = call.get(f"{side}_2" if encoder else side, call.get(side, []))
            by_token = [weight for word, weight in window for _ in range(self._counts(word)[encoder])][: self._room]
            weights[1 : 1 + len(by_token), feature : feature + width] = torch.tensor(by_token)[:, None]
            feature += width
        return None if (weights == 1).all() else weights.to(embeddings.device)
