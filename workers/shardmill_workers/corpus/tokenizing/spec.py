"""Settles, once for a job, all that its workers must agree on about the tokenizer."""

import asyncio
import hashlib
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from tokenizers import Tokenizer, __version__, models

from shardmill_workers.corpus.request import PreprocessRequest
from shardmill_workers.corpus.tokenizing import fetching, lingering, vocabularies
from shardmill_workers.corpus.tokenizing.fetching import TokenizerFiles
from shardmill_workers.errors import DamagedFileError, ShardmillError, UnsupportedError
from shardmill_workers.formats.small_files import parse_json_object
from shardmill_workers.formats.text import decode_text
from shardmill_workers.storage.locations import is_hub_name

_NARROW_VOCABULARY = 65_500  # Megatron's threshold, not 65,536
_NULL = msgspec.Raw(b"null")
_SAMPLE = "The Miller's 2,048 grindstones (unquestionably) turn in Z\xfcrich, \u6771\u4eac."
_USE_A_FLAG = "name it with --eod-token or --eod-id"

# Raw, so that no score in a model is parsed and printed again.
decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(frozen=True)
class TokenizerSpec:
    name: str
    definition: bytes = field(repr=False)
    """A tokenizer.json without truncation, padding or dropout."""
    splits_special_tokens: bool
    digest: str
    """Changes with anything that could change an id."""
    identity: str
    """The same for one tokenizer however it was named or saved."""
    vocab_size: int
    """One more than the largest id."""
    special_tokens: bool
    eod_id: int | None
    is_bpe: bool

    @property
    def dtype(self) -> str:
        return "uint16" if self.vocab_size < _NARROW_VOCABULARY else "int32"

    def load(self) -> Tokenizer:
        kept: Tokenizer | None = lingering.take((self.digest, self.splits_special_tokens))
        return kept or _load(self.definition, self.splits_special_tokens)


def _load(definition: bytes, splits_special_tokens: bool) -> Tokenizer:
    tokenizer = Tokenizer.from_buffer(definition)
    tokenizer.encode_special_tokens = splits_special_tokens
    return tokenizer


async def load_spec(request: PreprocessRequest, warnings: list[str]) -> TokenizerSpec:
    name, is_auto = request.tokenizer or request.vocab_file or "", False
    if request.tokenizer:
        found, is_auto = await fetching.fetch(name)
    elif request.merge_file:
        found = await vocabularies.gpt2_files(name, request.merge_file)
    else:
        lowercase = request.tokenizer_type == "BertWordPieceLowerCase"
        found = await vocabularies.bert_files(name, lowercase=lowercase)
    return await asyncio.to_thread(_settle, request, name, found, is_auto, warnings)


def _settle(
    request: PreprocessRequest,
    name: str,
    found: TokenizerFiles,
    is_auto: bool,
    warnings: list[str],
) -> TokenizerSpec:
    auto = None
    if is_auto:
        from shardmill_workers.corpus.tokenizing.auto_tokenizer import define

        auto = define(name, name.partition("@")[0] if is_hub_name(name) else None, found)
    splits = bool(auto and auto.splits_special_tokens)
    try:
        data = bytes(auto.tokenizer) if auto else decode_text(found[fetching.DEFINITION], name)
        definition = _deterministic(data, warnings)
        tokenizer = _load(definition, splits)
        vocabulary = tokenizer.get_vocab()
        largest = max([*vocabulary.values(), *tokenizer.encode("").ids])
    except Exception as error:  # the library raises nothing narrower
        raise DamagedFileError(
            f"{name} is not a tokenizer that `tokenizers` can load ({error!s:.200}); it must be "
            "a whole tokenizer.json, or the folder of a SentencePiece model and its config"
        ) from None
    if largest >= 1 << 31:
        raise UnsupportedError(f"{name} has the id {largest:,}, which does not fit in an int32")
    eod_id = None
    if request.append_eod:
        eod_id = _end_token(request, name, tokenizer, found, auto.eos_token if auto else None)
    digest = hashlib.sha256(__version__.encode() + definition).hexdigest()
    lingering.keep((digest, splits), tokenizer)
    return TokenizerSpec(
        name,
        definition,
        splits,
        digest,
        _identity(tokenizer, vocabulary),
        largest + 1,
        not request.no_special_tokens,
        eod_id,
        isinstance(tokenizer.model, models.BPE),
    )


def _identity(tokenizer: Tokenizer, vocabulary: dict[str, int]) -> str:
    """What each id stands for, and how a sample is cut. Records hold it: it can never change."""
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    sample: list[int] = []
    with suppress(Exception):  # it may have no token for these words, nor for unknown ones
        sample = tokenizer.encode(_SAMPLE, add_special_tokens=False).ids
    content = msgspec.msgpack.encode([tokens, sorted(vocabulary.values()), sample])
    return hashlib.sha256(content).hexdigest()[:32]


def _deterministic(data: bytes | str, warnings: list[str]) -> bytes:
    fields = decode_fields(data)
    if "model" not in fields:
        raise ValueError("it has no model")
    model = decode_fields(fields["model"])
    if msgspec.json.decode(model.get("dropout", _NULL)):
        warnings.append("the tokenizer's BPE dropout is turned off, since it makes ids random")
        fields["model"] = msgspec.Raw(msgspec.json.encode({**model, "dropout": None}))
    return msgspec.json.encode({**fields, "truncation": None, "padding": None})


def _end_token(
    request: PreprocessRequest,
    name: str,
    tokenizer: Tokenizer,
    configs: TokenizerFiles,
    default: str | None,
) -> int:
    token: str | int
    if request.eod_token is not None:
        token, origin = request.eod_token, "--eod-token"
    elif request.eod_id is not None:
        token, origin = request.eod_id, "--eod-id"
    else:
        token, origin = _configured_end(name, configs, default)
    number: int | None = None
    if isinstance(token, str):
        number = tokenizer.token_to_id(token.encode(errors="replace").decode())
    elif type(token) is int and 0 <= token < 1 << 31 and tokenizer.id_to_token(token) is not None:
        number = token
    if number is None:
        remedy = "" if origin.startswith("--") else f"; {_USE_A_FLAG}"
        raise ShardmillError(
            f"the end token {token!r:.80}, from {origin}, is no token of {name}{remedy}"
        )
    return number


def _configured_end(
    name: str, configs: TokenizerFiles, default: str | None
) -> tuple[str | int, str]:
    """The tokenizer's own word comes first: a chat model's config lists every stop token."""
    for file in (*fetching.TOKENIZER_CONFIGS, *fetching.MODEL_CONFIGS):
        if file not in configs:
            continue
        config = parse_json_object(configs[file], f"{file} of {name}")
        if file in fetching.TOKENIZER_CONFIGS:
            token = config.get("eos_token")
            token = token.get("content") if isinstance(token, dict) else token
        elif (token := config.get("eos_token_id")) is None:
            inner = config.get("text_config")
            token = inner.get("eos_token_id") if isinstance(inner, dict) else None
        if isinstance(token, list):
            if len(token) != 1:
                raise ShardmillError(
                    f"{file} of {name} has no single end token, but {token!r:.80}; {_USE_A_FLAG}"
                )
            token = token[0]
        if token is not None:
            return token, file
    if default is not None:
        return default, "the tokenizer's class"
    raise ShardmillError(
        f"--append-eod needs an end token, and no config of {name} has eos_token or "
        f"eos_token_id; {_USE_A_FLAG}"
    )
