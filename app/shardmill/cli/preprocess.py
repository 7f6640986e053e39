"""`shardmill preprocess`."""

from dataclasses import fields
from typing import Annotated, Any, Literal

import typer

from shardmill.cli.job_command import job_command
from shardmill.cli.megatron_arguments import (
    Inputs,
    OutputPrefix,
    SeveralKeysCommand,
    sources_and_prefix,
)
from shardmill.cli.merge import Overwrite, ShardSize, counted, describe_dataset
from shardmill.cli.options import DryRun
from shardmill_workers.corpus.request import (
    InputFormat,
    PreprocessRequest,
    TextUnit,
    TokenizerEngine,
    TokenizerType,
)
from shardmill_workers.sizes import format_size

command_class = SeveralKeysCommand

_INPUT, _TOKENIZER, _DOCUMENTS = "Input", "Tokenizer", "Documents"


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


def _show(result: dict[str, Any]) -> None:
    read, dropped = result["input"], result["dropped"]
    formats = ", ".join("plain text" if name == "text" else name for name in read["formats"])
    print(
        f"Read {counted(read['documents'], 'document')} from {counted(read['files'], 'file')} "
        f"({format_size(read['bytes'])} of {formats}); "
        f"tokenized with {result['tokenizer']['engine']}"
    )
    for dataset in result["outputs"]:
        print(f"Wrote {describe_dataset(dataset)}")
    if dropped["empty"] or dropped["bad"]:
        empty = counted(dropped["empty"], "empty document")
        print(f"Dropped {empty} and {counted(dropped['bad'], 'bad record')}")
    for example in dropped["examples"]:
        print(f"  {example}")


@job_command(_show)
def command(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SRC... PREFIX",
            help="Files, folders or globs, then the start of the output's names.",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        _option(
            _TOKENIZER,
            "A Hugging Face name, a folder or a tokenizer.json.",
            "--tokenizer",
            metavar="NAME",
        ),
    ] = None,
    tokenizer_type: Annotated[
        TokenizerType | None,
        _option(_TOKENIZER, "Megatron's name, such as BertWordPieceCase.", metavar="TYPE"),
    ] = None,
    vocab_file: Annotated[
        str | None, _option(_TOKENIZER, "GPT-2's vocab.json, or BERT's vocab.txt.")
    ] = None,
    merge_file: Annotated[str | None, _option(_TOKENIZER, "GPT-2's merges.txt.")] = None,
    tokenizer_engine: Annotated[
        TokenizerEngine, _option(_TOKENIZER, "`tokenizers` rules out faster engines.")
    ] = "auto",
    no_special_tokens: Annotated[
        bool,
        _option(_TOKENIZER, "Leave out its own start and end tokens.", "--no-special-tokens"),
    ] = False,
    append_eod: Annotated[
        bool, _option(_TOKENIZER, "End each document with the end token.", "--append-eod")
    ] = False,
    eod_token: Annotated[
        str | None, _option(_TOKENIZER, "The end token, if not the one in the config.")
    ] = None,
    eod_id: Annotated[int | None, _option(_TOKENIZER, "The end token, by its id.")] = None,
    json_keys: Annotated[
        list[str] | None,
        _option(
            _INPUT,
            "The keys or columns with text, each giving a dataset; meta.title is nested.",
            "--json-keys",
            "--columns",
            metavar="KEY...",
            show_default="text",
        ),
    ] = None,
    input_format: Annotated[
        InputFormat, _option(_INPUT, "How to read text files, if not by their content.")
    ] = "auto",
    text_unit: Annotated[TextUnit, _option(_INPUT, "One document of plain text.")] = "line",
    split: Annotated[
        str | None, _option(_INPUT, "Of a downloaded dataset, or `all`.", show_default="train")
    ] = None,
    encoding: Annotated[str, _option(_INPUT, "Of text without a byte order mark.")] = "utf-8",
    holdout: Annotated[
        str | None,
        _option(_DOCUMENTS, "Set shares aside, as in valid=0.01,test=0.01.", metavar="NAME=SHARE"),
    ] = None,
    skip_bad: Annotated[
        bool, _option(_INPUT, "Count and report bad records instead of failing.", "--skip-bad")
    ] = False,
    shuffle: Annotated[bool, _option(_DOCUMENTS, "In a random order.", "--shuffle")] = False,
    seed: Annotated[int | None, _option(_DOCUMENTS, "Of the shuffle.", show_default="0")] = None,
    count: Annotated[int | None, _option(_DOCUMENTS, "Only the first, after any shuffle.")] = None,
    split_sentences: Annotated[
        bool, _option(_DOCUMENTS, "Store each sentence as a sequence.", "--split-sentences")
    ] = False,
    keep_newlines: Annotated[
        bool, _option(_DOCUMENTS, "Keep the white space between sentences.", "--keep-newlines")
    ] = False,
    lang: Annotated[str, _option(_DOCUMENTS, "The language of the sentence model.")] = "english",
    shard_size: ShardSize = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    inputs: Inputs = None,
    output_prefix: OutputPrefix = None,
    megatron_tokenizer: Annotated[
        str | None, typer.Option("--tokenizer-model", "--tokenizer-name-or-path", hidden=True)
    ] = None,
    megatron_no_special: Annotated[
        bool, typer.Option("--tokenizer-hf-no-include-special-tokens", hidden=True)
    ] = False,
    vocab: Annotated[str | None, typer.Option(hidden=True)] = None,
    # Megatron's options that change nothing here, so that its command lines run as they are.
    dataset_impl: Annotated[Literal["mmap"], typer.Option(hidden=True)] = "mmap",
    ignored_value: Annotated[
        str | None,
        typer.Option(
            "--log-interval",
            "--partitions",
            "--chunk-size",
            "--torch-backend",
            "--merge",
            "--scratch",
            hidden=True,
        ),
    ] = None,
    keep_order: Annotated[bool, typer.Option("--keep-sequential-samples", hidden=True)] = False,
) -> PreprocessRequest:
    """Tokenize text into PREFIX_KEY_document.bin and .idx, Megatron's indexed format.

    Megatron's spellings work too: --input, --output-prefix, --tokenizer-model and the like.
    """
    given = dict(locals())
    source, destination = sources_and_prefix(paths, inputs, output_prefix)
    given |= {
        "tokenizer": tokenizer or megatron_tokenizer,
        "vocab_file": vocab_file or vocab,
        "no_special_tokens": no_special_tokens or megatron_no_special,
        "json_keys": tuple(key for keys in json_keys or ["text"] for key in keys.split(",")),
    }
    own = {f.name: given[f.name] for f in fields(PreprocessRequest) if f.name in given}
    return PreprocessRequest(source=source, destination=destination, **own)
