"""Settles, once for a job, all that its workers must agree on about the tokenizer."""

import asyncio
import hashlib
import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from shardmill_workers.corpus.request import PreprocessRequest
from shardmill_workers.corpus.sources import parse_json_object
from shardmill_workers.corpus.tokenizing import files
from shardmill_workers.errors import DamagedFileError, ShardmillError, UnsupportedError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_NARROW_VOCABULARY = 65_500  # Megatron's threshold, not 65,536
_NULL = msgspec.Raw(b"null")
_USE_A_FLAG = "name it with --eod-token or --eod-id"

# Raw, so that no score in a model is parsed and printed again.
decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(frozen=True)
class TokenizerSpec:
    name: str
    definition: bytes = field(repr=False)
    """A tokenizer.json without truncation, padding or dropout."""
    digest: str
    vocab_size: int
    """One more than the largest id."""
    special_tokens: bool
    eod_id: int | None

    @property
    def dtype(self) -> str:
        return "uint16" if self.vocab_size < _NARROW_VOCABULARY else "int32"


async def load_spec(request: PreprocessRequest, warnings: list[str]) -> TokenizerSpec:
    from shardmill_workers.corpus.tokenizing import vocabularies

    name = request.tokenizer or request.vocab_file or ""
    if request.tokenizer:
        found = await files.fetch(name)
    elif request.merge_file:
        found = await vocabularies.gpt2_files(name, request.merge_file)
    else:
        lowercase = request.tokenizer_type == "BertWordPieceLowerCase"
        found = await vocabularies.bert_files(name, lowercase=lowercase)
    return await asyncio.to_thread(_settle, request, name, found, warnings)


def _settle(
    request: PreprocessRequest, name: str, found: files.TokenizerFiles, warnings: list[str]
) -> TokenizerSpec:
    from tokenizers import Tokenizer, __version__

    try:
        definition = _deterministic(found.definition, warnings)
        tokenizer = Tokenizer.from_buffer(definition)
        largest = _largest_id(tokenizer)
    except Exception as error:  # the library raises nothing narrower
        raise DamagedFileError(
            f"{name} is not a tokenizer that `tokenizers` can load ({error!s:.200}); "
            "it must be a whole tokenizer.json, not a SentencePiece model or a bare vocabulary"
        ) from None
    if largest >= 1 << 31:
        raise UnsupportedError(f"{name} has the id {largest:,}, which does not fit in an int32")
    eod_id = _end_token(request, name, tokenizer, found.configs) if request.append_eod else None
    digest = hashlib.sha256(__version__.encode() + definition).hexdigest()
    return TokenizerSpec(
        name, definition, digest, largest + 1, not request.no_special_tokens, eod_id
    )


def _largest_id(tokenizer: "Tokenizer") -> int:
    from tokenizers.models import Unigram

    if isinstance(tokenizer.model, Unigram):  # a list, and often a long one, so it has no gaps
        last = tokenizer.get_vocab_size(with_added_tokens=False) - 1
        ids = [last, *tokenizer.get_added_tokens_decoder()]
    else:
        ids = list(tokenizer.get_vocab().values())
    largest: int = max(ids + tokenizer.encode("").ids)
    return largest


def _deterministic(data: bytes, warnings: list[str]) -> bytes:
    fields = decode_fields(data.decode(json.detect_encoding(data)))
    if "model" not in fields:
        raise ValueError("it has no model")
    model = decode_fields(fields["model"])
    if msgspec.json.decode(model.get("dropout", _NULL)):
        warnings.append("the tokenizer's BPE dropout is turned off, since it makes ids random")
        fields["model"] = msgspec.Raw(msgspec.json.encode({**model, "dropout": None}))
    return msgspec.json.encode({**fields, "truncation": None, "padding": None})


def _end_token(
    request: PreprocessRequest, name: str, tokenizer: "Tokenizer", configs: dict[str, bytes]
) -> int:
    token: str | int
    if request.eod_token is not None:
        token, origin = request.eod_token, "--eod-token"
    elif request.eod_id is not None:
        token, origin = request.eod_id, "--eod-id"
    else:
        token, origin = _configured_end(name, configs)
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


def _configured_end(name: str, configs: dict[str, bytes]) -> tuple[str | int, str]:
    """The tokenizer's own word comes first: a chat model's config lists every stop token."""
    for file in (*files.TOKENIZER_CONFIGS, *files.MODEL_CONFIGS):
        if file not in configs:
            continue
        config = parse_json_object(configs[file], f"{file} of {name}")
        if file in files.TOKENIZER_CONFIGS:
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
    raise ShardmillError(
        f"--append-eod needs an end token, and no config of {name} has eos_token or "
        f"eos_token_id; {_USE_A_FLAG}"
    )
