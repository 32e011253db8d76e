"""Peak memory of a rank under each engine, as `shardline trial` measures it, for a model that outweighs its batch."""

import json
import sys
from pathlib import Path

import transformers
import yaml

from benchmarks.harness import configure, measure, options, scratch_project
from workflow_lib.core.layout import ResultsLayout

ENGINES = {
    "ddp": {},
    "deepspeed, ZeRO-3": {"engine": "deepspeed", "zero_stage": 3, "optimizer": "torch"},
    "fsdp2": {"engine": "fsdp2"},
}


def save_model(folder: str, layers: int) -> int:
    config = transformers.BertConfig(num_hidden_layers=layers, hidden_size=768)
    model = transformers.BertModel(config, add_pooling_layer=False)
    model.save_pretrained(folder)
    return model.num_parameters()


def main() -> None:
    arguments = options(__doc__, layers=10, ranks=4)
    with scratch_project():
        print(f"{save_model('model', arguments.layers):,} parameters on {arguments.ranks} ranks", flush=True)
        config = yaml.safe_load(Path("config/config.yaml").read_text())
        run = config["runs"]["tagger"]
        run["model"] = {"name": "model", "tokenizer": run["model"]["name"]}
        run["batching"] |= {"global_batch_size": arguments.ranks, "cutoff_len": 16}
        peaks = {}
        for name, parallel in ENGINES.items():
            run["parallel"] = {"device": "cpu", "ranks_per_node": arguments.ranks, **parallel}
            configure(config)
            measure(Path(sys.executable).with_name("shardline"), "trial", "tagger", "--local")
            peaks[name] = json.loads(ResultsLayout(Path("results")).run("tagger").trial_report.read_text())[
                "peak_host_bytes"
            ]
            print(f"{name}: {peaks[name] / 1e9:.2f} GB, {peaks[name] / peaks['ddp']:.2f} of ddp's", flush=True)
    sys.exit(any(peak >= peaks["ddp"] for name, peak in peaks.items() if name != "ddp"))


if __name__ == "__main__":
    main()
