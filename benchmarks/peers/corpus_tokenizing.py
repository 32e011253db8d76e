"""datatrove tokenizes a folder of JSON Lines, in one task and without its shuffle."""

import tempfile
from pathlib import Path


def tokenize(folder: str, tokenizer: str, eos_token: str) -> int:
    """Returns the number of tokens that were written."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    with tempfile.TemporaryDirectory(dir=".") as out:
        writer = DocumentTokenizer(f"{out}/tokens", tokenizer, eos_token=eos_token, shuffle_documents=False)
        LocalPipelineExecutor([JsonlReader(folder), writer], logging_dir=f"{out}/logs").run()
        return sum(path.stat().st_size for path in Path(out, "tokens").glob("*.ds")) // writer.token_size
