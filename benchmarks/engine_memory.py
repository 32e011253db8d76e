"""Peak memory of a rank under each engine, as `shardline trial` measures it, for a model that outweighs its batch."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers
import yaml

from workflow_lib.controller.project import create_project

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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--ranks", type=int, default=4)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        create_project(Path(folder))
        os.chdir(folder)
        print(f"{save_model('model', arguments.layers):,} parameters on {arguments.ranks} ranks", flush=True)
        config = yaml.safe_load(Path("config/config.yaml").read_text())
        run = config["runs"]["tagger"]
        run["model"] = {"name": "model", "tokenizer": run["model"]["name"]}
        run["batching"] |= {"global_batch_size": arguments.ranks, "cutoff_len": 16}
        peaks = {}
        for name, parallel in ENGINES.items():
            run["parallel"] = {"device": "cpu", "ranks_per_node": arguments.ranks, **parallel}
            Path("config/config.yaml").write_text(yaml.safe_dump(config))
            command = [str(Path(sys.executable).with_name("shardline")), "trial", "tagger", "--local", "--json"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            peaks[name] = json.loads(done.stdout)["peak_host_bytes"]
            print(f"{name}: {peaks[name] / 1e9:.2f} GB, {peaks[name] / peaks['ddp']:.2f} of ddp's", flush=True)
    sys.exit(any(peak >= peaks["ddp"] for name, peak in peaks.items() if name != "ddp"))


if __name__ == "__main__":
    main()
