"""`tokenizers` alone, on all cores and with no index: SOURCE TOKENIZER_FILE FOLDER DTYPE."""

import json
import sys
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

if __name__ == "__main__":
    source, definition, folder, dtype = sys.argv[1:]
    tokenizer = Tokenizer.from_file(definition)
    Path(folder).mkdir()
    with open(source, "rb") as lines, open(f"{folder}/ids.bin", "wb") as output:
        while texts := [json.loads(line)["text"] for line in islice(lines, 1000)]:
            for encoding in tokenizer.encode_batch_fast(texts):
                output.write(np.array(encoding.ids, dtype).data)
