"""The programs that call the functions: a bare script, a notebook's kernel, a Trainer."""

import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
import torch
from jupyter_client.manager import start_new_kernel
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import shardmill
from tests.support.checkpoints import (
    assert_same_bits,
    read_universal,
    read_weights,
    source,
    weight_truth,
)
from tests.support.synthetic import random_state, write_zero

CASE = "z2-plain-dp3"

# Workers inherit the import path. With this on it, they finish three tasks and then wait.
STALLING = """
import asyncio, os, pathlib, sys
if "shardmill_workers.engines.worker" in sys.orig_argv:
    from shardmill_workers.transfer import scheduling, phases
    scheduling._FILE_COST_BYTES = 1 << 30  # a task for each file
    run_lanes, begun, sign = phases.run_lanes, [], pathlib.Path(__file__).with_name("stalled")
    async def stalling(*arguments):
        begun.append(None)
        if len(begun) > 3 and not sign.exists():
            sign.touch()
            await asyncio.Event().wait()
        return await run_lanes(*arguments)
    phases.run_lanes = stalling
"""


@pytest.fixture
def stalling_job(tmp_path):
    """The true tensors of `tmp_path / "tag"`, whose first conversion makes `site/stalled`."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(STALLING)
    state = random_state({f"p{number}": (500,) for number in range(4)})
    write_zero(tmp_path / "tag", state, [["p0", "p1", "p2", "p3"]], 2)
    return state


def test_a_script_needs_no_main_guard_and_no_torch(tmp_path):
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""
            import sys
            import shardmill
            assert not {"asyncio", "msgspec"} & set(sys.modules)
            print("started", flush=True)
            sys.modules["torch"] = None
            shardmill.convert(sys.argv[1], "out", format="safetensors", workers=2)
            checkpoint = shardmill.open_checkpoint("out")
            print(len([checkpoint.shape(name) for name in checkpoint]))
        """)
    )
    command = [sys.executable, "script.py", source(CASE)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.stderr, done.stdout) == ("", f"started\n{len(weight_truth(CASE))}\n")
    assert_same_bits(read_weights(tmp_path / "out"), weight_truth(CASE))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_job_and_the_same_call_resumes(
    number, stalling_job, tmp_path, monkeypatch
):
    def interrupt(progress):
        if (tmp_path / "site/stalled").exists():
            assert 0 < progress["done"] < progress["total"]
            signal.raise_signal(number)

    monkeypatch.syspath_prepend(tmp_path / "site")
    children = set(psutil.Process().children())
    handler = signal.default_int_handler if number == signal.SIGINT else lambda *_: sys.exit(1)
    before = signal.signal(number, handler)
    try:
        with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
            shardmill.convert(tmp_path / "tag", tmp_path / "out", workers=1, on_progress=interrupt)
    finally:
        signal.signal(number, before)
    assert set(psutil.Process().children()) <= children
    assert not read_universal(tmp_path / "out")

    result = shardmill.convert(tmp_path / "tag", tmp_path / "out", workers=1)
    assert result["stats"]["skipped_tasks"] == 3
    assert_same_bits(read_universal(tmp_path / "out"), stalling_job)


def test_a_notebook_interrupts_resumes_and_reads(stalling_job, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    kernel, client = start_new_kernel(startup_timeout=120, cwd=tmp_path)
    printed = []

    def on_output(message):
        printed.append(text := message["content"].get("text", ""))
        if "stalled" in text:
            kernel.interrupt_kernel()

    def cell(code):
        options = {"output_hook": on_output, "timeout": 120, "stop_on_error": False}
        return client.execute_interactive(textwrap.dedent(code), **options)["content"]

    try:
        first = cell("""
            import asyncio, os, sys, shardmill
            asyncio.get_running_loop()
            sys.path.insert(0, os.path.abspath("site"))
            words = ["stalled"]
            def tell(progress):
                if words and os.path.exists("site/stalled"):
                    print(words.pop(), flush=True)
            shardmill.convert("tag", "out", workers=1, on_progress=tell)
        """)
        assert first.get("ename") == "KeyboardInterrupt", first
        second = cell("""
            print(shardmill.convert("tag", "out", workers=1)["stats"]["skipped_tasks"])
            print(shardmill.open_checkpoint("tag").optimizer["p2"]["exp_avg"][7].item())
        """)
        assert second["status"] == "ok", second
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert "".join(printed).split()[-2:] == ["3", str(stalling_job["p2", "exp_avg"][7].item())]
    assert_same_bits(read_universal(tmp_path / "out"), stalling_job)


def test_a_trainers_callback_exports_each_save(tmp_path, monkeypatch):
    held = {}

    def refuse(*_):
        pytest.fail("the host was forked, or lost a signal handler")

    class Export(TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            saved = tmp_path / f"run/checkpoint-{state.global_step}"
            weights = {name: t.clone() for name, t in model.state_dict().items()}
            held[state.global_step] = {name: t.bfloat16() for name, t in weights.items()}
            with monkeypatch.context() as patch:
                patch.setattr(os, "fork", refuse)
                patch.setattr(signal, "signal", refuse)
                out = tmp_path / f"eval/{state.global_step}"
                shardmill.convert(saved, out, format="hf", dtype="bf16", workers=1)
            assert_same_bits(shardmill.open_checkpoint(saved), weights)

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 5))]
    steps = {"max_steps": 2, "save_steps": 1, "learning_rate": 0.1}
    arguments = TrainingArguments(tmp_path / "run", use_cpu=True, report_to=[], **steps)
    Trainer(model, arguments, train_dataset=rows, callbacks=[Export()]).train()
    assert list(held) == [1, 2]
    for step, weights in held.items():
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / f"eval/{step}", dtype="auto")
        assert_same_bits(loaded.state_dict(), weights)
