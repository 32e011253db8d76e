"""Raw JSONL to shards and a token cache, beside `datasets.map` and then `webdataset.ShardWriter`.

Each side is timed as whole processes, with one of them at a time and with two. Made-up texts repeat their words more
than real ones, which favours Shardline's word cache, so give real ones with `--corpus`.
"""

import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.harness import best, call, configure, judge, options, scratch_project, stages, take_turns, timed
from benchmarks.synthetic import text_config, write_texts
from workflow_lib.config.loading import load_config
from workflow_lib.core.files import remove_folder
from workflow_lib.stages.jobs.tokens import EncodingSpec


def ours(parts: int) -> float:
    config = text_config("texts")
    # The peer does not validate, so validation is not timed. Under `leaks: drop`, encoding would wait for `validate`.
    config["datasets"]["texts"] |= {"parts": parts, "leaks": "warn"}
    configure(config)
    for name in ("datasets", "tokens"):  # or later turns would reuse the token cache
        remove_folder(load_config().layout.root / name)
    stage, encoding = (
        partial(stages(), dataset="texts", split="train"),
        EncodingSpec.for_run(load_config(), "texts").slug,
    )

    def on_parts(name: str, **wildcards: str) -> None:
        with ThreadPoolExecutor() as jobs:
            list(jobs.map(lambda part: stage(name, part=part, **wildcards), range(parts)))

    seconds = timed(lambda: on_parts("convert")) + timed(lambda: stage("manifest"))
    if parts > 1:
        on_parts("validate_part")  # whose report `encode` reads
    seconds += timed(lambda: on_parts("encode", encoding=encoding))
    return seconds + (timed(lambda: stage("merge_tokens", encoding=encoding)) if parts > 1 else 0)


def main() -> None:
    given = options(__doc__, paths={"corpus": "JSONL with `text` and `label`"}, turns=3, texts=100_000)
    with scratch_project():
        if given.corpus:
            shutil.copy(given.corpus, "texts.jsonl")
        else:
            write_texts("texts.jsonl", given.texts, median_words=60, rare_share=0.1)
        configure(text_config("texts"))
        config = load_config()
        stages()("fetch_tokenizer", source=(source := config.tokenizer_source("texts").slug))
        files = {
            "source": "texts.jsonl",
            "tokenizer": str(config.layout.tokenizer_metadata(source).with_name("tokenizer.json")),
        }

        def peer(processes: int) -> float:
            with tempfile.TemporaryDirectory(dir=".") as folder:
                _, usage = call("peers.conversion:convert", "training", **files, folder=folder, processes=processes)
            return usage.seconds

        sides = {"Shardline": ours, "datasets and ShardWriter": peer}
        contestants = {f"{name}, {n} processes": partial(run, n) for name, run in sides.items() for n in (1, 2)}
        seconds = take_turns(given.turns, contestants, "s")
    theirs, own = (best(seconds, name, choose=min) for name in ("datasets", "Shardline"))
    sys.exit(not judge("JSONL to shards and tokens", theirs, own, at_least=1.5))


if __name__ == "__main__":
    main()
