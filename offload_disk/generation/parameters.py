"""The `parameters` text in an output: the form that the Stable Diffusion web UIs write and other tools read.

It is the prompt, a line with the negative prompt, and a line of `Name: value` pairs. A value with a comma, a colon, a
quote or a line end is a JSON string. Outputs are kept for years, so a name never changes its meaning.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

PROMPT, NEGATIVE_PROMPT, BATCH_POSITION = "Prompt", "Negative prompt", "Batch position"
_EXACT_NAMES = {PROMPT: "Exact prompt", NEGATIVE_PROMPT: "Exact negative prompt"}
_PAIR = re.compile(r'([^,:"]+): ("(?:\\.|[^"\\])*+"|[^,:"]*)(?:, |\Z)')
_ITEM = re.compile(r'(?:^|, )("(?:\\.|[^"\\])*+"|[^,]+)')


def format_parameters(settings: Mapping[str, str]) -> str:
    prompts = {name: settings[name] for name in _EXACT_NAMES if name in settings}
    pairs = {name: text for name, text in settings.items() if name not in prompts}
    # A reader takes the prompts apart by their lines, so those that could mislead it are also given as pairs.
    if any(not text or re.search(rf"[\r\n]|^{NEGATIVE_PROMPT}:", text) for text in prompts.values()):
        pairs |= {_EXACT_NAMES[name]: text for name, text in prompts.items()}
    negative = [f"{NEGATIVE_PROMPT}: {prompts[NEGATIVE_PROMPT]}"] if prompts.get(NEGATIVE_PROMPT) else []
    last_line = ", ".join(f"{name}: {_quoted(text)}" for name, text in pairs.items())
    return "\n".join([prompts.get(PROMPT, ""), *negative, last_line])


def parse_parameters(text: str) -> dict[str, str]:
    """The settings from which `format_parameters` made this text. Raises ValueError for text of another form."""
    head, _, last_line = text.rpartition("\n")
    pairs: dict[str, str] = {}
    position = 0
    while position < len(last_line) or not pairs:
        if (pair := _PAIR.match(last_line, position)) is None:
            raise ValueError("the last line is not a list of settings")
        pairs[pair[1]], position = json.loads(pair[2]) if pair[2].startswith('"') else pair[2], pair.end()
    if exact := {name: pairs.pop(alias) for name, alias in _EXACT_NAMES.items() if alias in pairs}:
        return exact | pairs
    prompt, _, negative = head.partition(f"\n{NEGATIVE_PROMPT}: ")
    return {name: text for name, text in ((PROMPT, prompt), (NEGATIVE_PROMPT, negative)) if text} | pairs


def settings_of_grid(cells: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Each setting lists its values for a reader. `Grid` has those that vary as JSON, which can be taken apart."""
    names = dict.fromkeys(name for cell in cells for name in cell if name != BATCH_POSITION)
    values = {name: list(dict.fromkeys(cell.get(name, "") for cell in cells)) for name in names}
    settings = {name: ("\n" if name in _EXACT_NAMES else ", ").join(each) for name, each in values.items()}
    varying = {name: each for name, each in values.items() if len(each) > 1}
    return settings | {"Grid": json.dumps(varying, ensure_ascii=False)}


def format_list(items: Iterable[str]) -> str:
    """Several items as one value. An item with a comma or a quote is a JSON string."""
    return ", ".join(json.dumps(item, ensure_ascii=False) if re.search('[,"]', item) else item for item in items)


def parse_list(text: str) -> list[str]:
    """The items of `format_list`. Raises ValueError for a broken JSON string."""
    return [json.loads(item) if item.startswith('"') else item for item in _ITEM.findall(text)]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if re.search(r'[,:"\r\n]|^$', text) else text
