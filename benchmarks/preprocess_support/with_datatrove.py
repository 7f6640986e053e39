"""datatrove's Megatron tokenizer, with its defaults: SOURCE TOKENIZER_FILE FOLDER."""

import sys
from pathlib import Path

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer

if __name__ == "__main__":
    source, tokenizer, folder = Path(sys.argv[1]), *sys.argv[2:]
    pipeline = [
        JsonlReader(str(source.parent), glob_pattern=source.name),
        MegatronDocumentTokenizer(folder, tokenizer_name_or_path=tokenizer),
    ]
    LocalPipelineExecutor(pipeline, logging_dir=f"{folder}/logs").run()
