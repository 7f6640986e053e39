"""The requests of the corpus jobs."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from shardmill_workers.corpus.holdout import Holdout
from shardmill_workers.errors import UsageError
from shardmill_workers.pipeline.request import DRY_RUN, JobRequest, option
from shardmill_workers.sizes import parse_size
from shardmill_workers.storage import locations

InputFormat = Literal["auto", "json", "csv", "unquoted-tsv", "text"]
TextUnit = Literal["line", "paragraph", "file"]
TokenizerEngine = Literal["auto", "tokenizers"]
TokenizerType = Literal[
    "HuggingFaceTokenizer",
    "PretrainedFromHF",
    "GPT2BPETokenizer",
    "BertWordPieceLowerCase",
    "BertWordPieceCase",
]

_CHOICES = {
    "input_format": get_args(InputFormat),
    "text_unit": get_args(TextUnit),
    "tokenizer_engine": get_args(TokenizerEngine),
    "tokenizer_type": get_args(TokenizerType),
}
_NEEDS = {
    "keep_newlines": "split_sentences",
    "eod_token": "append_eod",
    "eod_id": "append_eod",
    "merge_file": "vocab_file",
}
_KEY = re.compile(r"[^/\\\x00-\x1f\x7f\ud800-\udfff]{1,100}")
_MOST_KEYS = 16


def _only_with(field: str) -> dict[str, Any]:
    return {"json_schema_extra": {"x-only-with": {field: [True]}}}


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class _DatasetRequest(JobRequest):
    source: str | tuple[str, ...] = option(
        "Files, folders or globs, in order: paths or s3://, az://, gs:// or hf:// URLs.",
        examples=[["data/corpus.jsonl"]],
    )
    destination: str = option("The prefix of the files to write.", examples=["data/corpus"])
    shard_size: int | str | None = option(
        "Write several pairs, each .bin at most this large (20GB), and a manifest.", None
    )
    overwrite: bool = option("Replace an earlier output with this prefix.", False)
    dry_run: bool = option(DRY_RUN, False)

    def __post_init__(self) -> None:
        if not self.source:
            raise UsageError("name at least one file, folder or glob to read", "source")
        last = (prefix := str(self.destination)).rpartition("/")[2]
        is_bucket = locations.is_url(prefix) and prefix.count("/") == 2
        if last in ("", ".", "..", "~") or is_bucket:
            raise UsageError(
                "the output prefix must end in the start of a file's name, as data/corpus does",
                "destination",
            )
        if self.shard_size is not None:
            parse_size(self.shard_size, "shard_size")

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else tuple(self.source)

    @property
    def shard_bytes(self) -> int | None:
        return None if self.shard_size is None else parse_size(self.shard_size, "shard_size")

    def output_location(self) -> str:
        return self.destination


@dataclass(frozen=True, kw_only=True)
class PreprocessRequest(_DatasetRequest):
    """Tokenize text into Megatron's indexed format."""

    location_fields: ClassVar[tuple[str, ...]] = (
        "source",
        "destination",
        "vocab_file",
        "merge_file",
    )
    hub_fields: ClassVar[tuple[str, ...]] = ("tokenizer",)
    planner: ClassVar[str] = "shardmill_workers.corpus.planner:plan_preprocess"
    planner_modules: ClassVar[tuple[str, ...]] = ("shardmill_workers.corpus.planner",)

    kind: Literal["preprocess"] = "preprocess"
    tokenizer: str | None = option(
        "A Hugging Face name (NAME or NAME@REVISION), a folder or a tokenizer.json.",
        None,
        examples=["openai-community/gpt2"],
        json_schema_extra={"x-required-with": {"vocab_file": [None]}},
    )
    tokenizer_type: TokenizerType | None = option("Megatron's name for the tokenizer.", None)
    vocab_file: str | None = option("GPT-2's vocab.json, or BERT's vocab.txt.", None)
    merge_file: str | None = option("GPT-2's merges.txt.", None)
    tokenizer_engine: TokenizerEngine = option("`tokenizers` rules out faster engines.", "auto")
    no_special_tokens: bool = option("Leave out the tokenizer's start and end tokens.", False)
    json_keys: tuple[str, ...] | str = option(
        "The keys or columns with text, each giving a dataset; `meta.title` is nested.", ("text",)
    )
    input_format: InputFormat = option("How to read text files, if not by content.", "auto")
    text_unit: TextUnit = option("What one document is in plain text.", "line")
    encoding: str = option("Of text files that have no byte order mark.", "utf-8")
    split: str | None = option("The split of a downloaded dataset (train), or `all`.", None)
    holdout: str | None = option(
        "Shares of the documents to write as datasets of their own.",
        None,
        examples=["valid=0.01,test=0.01"],
    )
    append_eod: bool = option("End each document with the end token.", False)
    eod_token: str | None = option(
        "The end token, if not the one in the config.", None, **_only_with("append_eod")
    )
    eod_id: int | None = option("The end token, by its id.", None, **_only_with("append_eod"))
    split_sentences: bool = option("Store each sentence as a sequence.", False)
    keep_newlines: bool = option(
        "Keep the white space between sentences.", False, **_only_with("split_sentences")
    )
    lang: str = option("The language of the sentence model.", "english")
    shuffle: bool = option("Write the documents in a random order.", False)
    seed: int | None = option("The seed of the shuffle (0).", None)
    count: int | None = option("Take only the first documents, after any shuffle.", None)
    skip_bad: bool = option("Count and report bad records instead of failing.", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for field, choices in _CHOICES.items():
            if getattr(self, field) not in (*choices, None):
                raise UsageError(f"{_flag(field)} must be one of {', '.join(choices)}", field)
        for field, needed in _NEEDS.items():
            value = getattr(self, field)
            if value is not None and value is not False and not getattr(self, needed):
                raise UsageError(f"{_flag(field)} goes with {_flag(needed)}", field)
        for field, least in (("seed", 0), ("count", 1), ("eod_id", 0)):
            if (value := getattr(self, field)) is not None and value < least:
                raise UsageError(f"{_flag(field)} must be at least {least}", field)
        if self.eod_token is not None and self.eod_id is not None:
            raise UsageError("give --eod-token or --eod-id, not both", "eod_id")
        if not re.fullmatch(r"[a-z]{2,30}", self.lang):
            raise UsageError("--lang must be a name in lower case, such as english", "lang")
        try:
            "text".encode(self.encoding)
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {self.encoding!r:.40} is unknown; try cp1252 or utf-16-le", "encoding"
            ) from None
        Holdout.parse(self.holdout)
        self._check_keys()
        self._check_tokenizer()

    @property
    def keys(self) -> tuple[str, ...]:
        keys = self.json_keys
        return tuple(keys.split(",") if isinstance(keys, str) else keys)

    def _check_keys(self) -> None:
        keys = self.keys
        if not 1 <= len(set(keys)) == len(keys) <= _MOST_KEYS:
            raise UsageError(f"--json-keys takes 1 to {_MOST_KEYS} different keys", "json_keys")
        for key in keys:
            if not _KEY.fullmatch(key):
                raise UsageError(
                    f"the key {key!r} cannot be a part of a file's name; "
                    "write a nested key with dots, as in meta.title",
                    "json_keys",
                )

    def _check_tokenizer(self) -> None:
        kind = self.tokenizer_type
        if bool(self.tokenizer) == bool(self.vocab_file):
            raise UsageError(
                "give either --tokenizer (a Hugging Face name, a folder or a tokenizer.json) "
                "or Megatron's --vocab-file",
                "tokenizer",
            )
        if self.tokenizer:
            fits = kind in (None, "HuggingFaceTokenizer", "PretrainedFromHF")
        elif self.merge_file:
            fits = kind in (None, "GPT2BPETokenizer")
        else:
            fits = kind in ("BertWordPieceLowerCase", "BertWordPieceCase")
        if not fits:
            raise UsageError(
                "--tokenizer-type GPT2BPETokenizer goes with --vocab-file and --merge-file, "
                "BertWordPieceLowerCase or BertWordPieceCase with --vocab-file alone, "
                "and HuggingFaceTokenizer with --tokenizer",
                "tokenizer_type",
            )


@dataclass(frozen=True, kw_only=True)
class MergeRequest(_DatasetRequest):
    """Join indexed datasets into one."""

    location_fields: ClassVar[tuple[str, ...]] = ("source", "destination")
    planner: ClassVar[str] = "shardmill_workers.corpus.merge:plan_merge"

    kind: Literal["merge"] = "merge"
    source: str | tuple[str, ...] = option(
        "Datasets (without .bin or .idx), folders of them or globs, in order.",
        examples=[["data/books_text_document", "data/web_text_document"]],
    )
    destination: str = option(
        "The dataset to write, without .bin or .idx.", examples=["data/all_text_document"]
    )
