"""A plugin: the NER task, misbehaving as `faults.json` says. It also shows what a rank has open."""

import json
import os
import signal
import time
from pathlib import Path

from workflow_lib.tasks.base import TASKS
from workflow_lib.tasks.ner import NerSettings


@TASKS.register("faulty_ner")
class FaultySettings(NerSettings):
    def learner(self, head):
        from workflow_lib.tasks.ner.model import NerLearner

        class FaultyLearner(NerLearner):
            def build_model(self, base):
                model = super().build_model(base)
                model.register_forward_pre_hook(Saboteur())
                return model

            def collate(self, samples, rows):
                if json.loads(Path("faults.json").read_text()).get("log_samples"):
                    with Path(f"loaded-{os.getpid()}.jsonl").open("a") as log:
                        log.writelines(
                            f"{json.dumps([each.rng_key[1], each.source])}\n" for each in samples if each.rng_key
                        )
                return super().collate(samples, rows)

        return FaultyLearner(self, head)


class Saboteur:
    def __init__(self):
        self.calls = 0

    def __call__(self, module, arguments):
        self.calls += 1
        faults, rank = json.loads(Path("faults.json").read_text()), int(os.environ.get("RANK", 0))
        if faults.get("record"):
            facts = {"maps": Path("/proc/self/maps").read_text(), "env": dict(os.environ)}
            Path(f"rank-{rank}.json").write_text(json.dumps(facts))
        if faults.get("rank", rank) != rank:
            return
        time.sleep(faults.get("sleep", 0))
        if self.calls == faults.get("raise_at"):
            raise ArithmeticError("the planted fault")
        if self.calls == faults.get("hang_at"):
            time.sleep(3600)
        if self.calls == faults.get("freeze_at"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.calls == faults.get("die_at"):
            os.kill(os.getpid(), signal.SIGKILL)
