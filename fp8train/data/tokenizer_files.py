"""Gathers a tokenizer from all the files in which `transformers` looks for its parts."""

from typing import Any

from fp8train.hub import ModelFiles, local_path, read_json

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
# How Qwen's tokenizers split a text into words.
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_OF_MERGES = ("GPT2Tokenizer", "Qwen2Tokenizer")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(name: str, *, completed: bool = True) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read a tokenizer's definition (tokenizer.json), and its settings with its chat template.

    If `completed`, they have the tokens and the template that only other files name.
    """
    local = local_path(name)
    if name.endswith(".json") and not local.exists():
        raise FileNotFoundError("there is no such file")
    files = ModelFiles(str(local.parent) if local.is_file() else name)
    path = local if local.is_file() else files.find(DEFINITION)
    settings = files.json(SETTINGS)
    if not (path or settings) and files.base:  # An adapter need not have a tokenizer of its own.
        files = files.base
        path, settings = files.find(DEFINITION), files.json(SETTINGS)
    definition = read_json(path) if path else _from_merges(files, settings)
    if path := files.find_optional(TEMPLATE):
        settings["chat_template"] = path.read_text("utf-8-sig")
    if not completed:
        return definition, settings
    listed = settings.get("added_tokens_decoder")
    if listed is None:
        settings |= files.json("special_tokens_map.json", optional=True)
    specials = _special_tokens(settings)
    if listed is None:
        known = {x["content"] for x in definition.get("added_tokens") or []}
        listed = {
            index: {"content": text, "special": text in specials}
            for text, index in files.json("added_tokens.json", optional=True).items()
            if text not in known
        }
    in_order = [listed[index] for index in sorted(listed, key=int)]
    usual = settings.get("chat_template")
    if isinstance(usual, str) and (path := files.find_optional(_TOOL_TEMPLATE)):
        named = {"default": usual, "tool_use": path.read_text("utf-8-sig")}
        settings["chat_template"] = [{"name": k, "template": x} for k, x in named.items()]
    return _with_tokens(definition, in_order, specials), settings


def _from_merges(files: ModelFiles, settings: dict[str, Any]) -> dict[str, Any]:
    """Build the definition of a byte-level BPE that is saved as vocab.json and merges.txt."""
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
    merges = files.find("merges.txt") if kind in _OF_MERGES else None
    if not (merges and (vocab := files.json("vocab.json", optional=True))):
        raise FileNotFoundError(
            f"it has no {DEFINITION}. If `transformers` loads it, save_pretrained writes one"
        )
    lines = merges.read_text("utf-8-sig").splitlines()
    pairs = [line for line in lines if line and not line.startswith("#version")]
    qwen, prefix = kind.startswith("Qwen"), bool(settings.get("add_prefix_space"))
    coder = {"type": "ByteLevel", "trim_offsets": True, "use_regex": not qwen}
    coder["add_prefix_space"] = prefix
    words = {"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated"}
    both = {"type": "Sequence", "pretokenizers": [words | {"invert": False}, coder]}
    return {
        "version": "1.0",
        "normalizer": {"type": "NFC"} if qwen else None,
        "pre_tokenizer": both if qwen else coder,
        "decoder": coder,
        "model": {"type": "BPE", "vocab": vocab, "merges": pairs},
    }


def content_of(token: Any) -> str | None:
    """Return a token's text, which the settings give alone or in an object."""
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _special_tokens(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the tokens that the settings name, by text, in the order in which they get ids."""
    usual = [f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    roles = dict.fromkeys([*usual, *(key for key in settings if key.endswith("_token"))])
    tokens = list(map(settings.get, roles))
    for some in filter(None, map(settings.get, _LISTS)):
        tokens += some.values() if isinstance(some, dict) else some
    return {
        text: (token if isinstance(token, dict) else {}) | {"content": text, "special": True}
        for token in tokens
        if (text := content_of(token))
    }


def _with_tokens(
    definition: dict[str, Any], listed: list[dict[str, Any]], specials: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    """Add to a definition the tokens that it lacks. The flags in `listed` override its own."""
    before = definition.get("added_tokens") or []
    added = {token["content"]: token for token in before}
    vocab = definition["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {x[0]: index for index, x in enumerate(vocab)}
    following = max([len(ids), *(token["id"] + 1 for token in before)])
    for token, prevails in (*((x, True) for x in listed), *((x, False) for x in specials.values())):
        if (text := token["content"]) not in added:
            blank = dict.fromkeys(_FLAGS, False) | {"normalized": not token.get("special")}
            added[text] = {"id": ids.get(text, following), "content": text, **blank}
            following += text not in ids
        elif not prevails:
            continue
        added[text] = added[text] | {flag: token[flag] for flag in _FLAGS if flag in token}
    after = list(added.values())
    return definition if after == before else definition | {"added_tokens": after}
