"""Builds the tokenizers that Megatron makes of bare vocabulary files."""

import json
import re

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from shardmill_workers.corpus.tokenizing.fetching import (
    DEFINITION,
    TOKENIZER_CONFIGS,
    TokenizerFiles,
    read_required,
)
from shardmill_workers.errors import DamagedFileError
from shardmill_workers.formats.small_files import parse_json_object
from shardmill_workers.formats.text import decode_text

_GPT2_CONFIG = json.dumps({"eos_token": "<|endoftext|>"}).encode()  # fixed by Megatron's class
_LONGEST_BERT_WORD = 200


async def _read_lines(location: str) -> list[str]:
    text = decode_text(await read_required(location), location)
    return re.split(r"\r\n?|\n", text.rstrip("\r\n"))


async def gpt2_files(vocab_file: str, merge_file: str) -> TokenizerFiles:
    vocabulary = parse_json_object(await read_required(vocab_file), vocab_file)
    merges = []
    for number, line in enumerate(await _read_lines(merge_file), 1):
        if line.strip() and not (number == 1 and line.startswith("#version")):
            if len(pair := line.split()) != 2:
                raise DamagedFileError(f"{merge_file}, line {number}: a merge is two tokens")
            merges.append((pair[0], pair[1]))
    try:
        tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    except Exception as error:  # the library raises nothing narrower
        raise DamagedFileError(f"{vocab_file} and {merge_file} do not fit: {error}") from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return {DEFINITION: tokenizer.to_str().encode(), TOKENIZER_CONFIGS[0]: _GPT2_CONFIG}


async def bert_files(vocab_file: str, *, lowercase: bool) -> TokenizerFiles:
    """As in Megatron, there is no [CLS] or [SEP]: its BERT dataset adds those."""
    vocabulary = {line.strip(): at for at, line in enumerate(await _read_lines(vocab_file))}
    if "[UNK]" not in vocabulary:
        raise DamagedFileError(f"{vocab_file} is not a BERT vocabulary: no line says [UNK]")
    tokenizer = Tokenizer(
        models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=_LONGEST_BERT_WORD)
    )
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return {DEFINITION: tokenizer.to_str().encode()}
