"""Runs the Trainer example on forked ranks, which share its slow imports.

    trainer_ranks.py PREFIX RUN RANKS LOG KILLED_AT [RESUME]

Each rank appends what it saw to LOG.RANK, as lines of JSON.
"""

import json
import os
import signal
import socket
import sys
import traceback

os.environ.update(TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")

from examples import train_with_trainer as example  # isort: skip (it sets DeepSpeed's variables)
from transformers import TrainerCallback


def run_rank(prefix, run, log, killed_at, resume):
    trainer = example.make_trainer(prefix, run, vocab_size=257, steps=8)

    def note(**entry):
        with open(f"{log}.{os.environ['RANK']}", "a") as file:
            print(json.dumps(entry), file=file)

    def see(model, _arguments, inputs):
        if model.training:
            note(step=trainer.state.global_step + 1, rows=inputs["input_ids"].tolist())

    class Watch(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            note(step=state.global_step, **logs)
            if state.global_step == killed_at:
                os.killpg(0, signal.SIGKILL)

    trainer.model.register_forward_pre_hook(see, with_kwargs=True)
    trainer.add_callback(Watch)
    trainer.train(resume_from_checkpoint=resume)


def main(prefix, run, ranks, log, killed_at, resume=None):
    assert os.getpgid(0) == os.getpid(), "it ends its process group, so it must have its own"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    for rank in map(str, range(int(ranks))):
        if not os.fork():
            os.environ.update(RANK=rank, LOCAL_RANK=rank, MASTER_PORT=port)
            os.environ.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
            try:
                run_rank(prefix, run, log, int(killed_at), resume)
            except BaseException:
                traceback.print_exc()
                os.killpg(0, signal.SIGTERM)
            os._exit(0)
    sys.exit(max(os.wait()[1] for _ in range(int(ranks))) > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
