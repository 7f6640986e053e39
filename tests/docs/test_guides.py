"""The README and the guides, run as written on small real checkpoints and judged by consumers."""

import gzip
import json
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from shardmill.loader import IndexedDataset
from tests.docs.pages import ROOT, reading
from tests.support import models
from tests.support.checkpoints import DATA, assert_same_bits, convert, source, verify
from tests.support.daemon import Daemon, wait_until
from tests.support.files import read_tree

MEGATRON = DATA / "frameworks/megatron-0.13-llama-dp2-tp2"
TITAN = DATA / "frameworks/titan-llama-dp2"
LLAMA = "meta-llama/Llama-3.1-8B"
END = 256


def test_every_guide_has_a_test():
    guides = {f"test_{page.stem.replace('-', '_')}" for page in ROOT.glob("docs/guides/*.md")}
    assert guides and guides <= globals().keys()


@pytest.fixture
def corpus(hub, tokenizer_files):
    hub.push("openai-community/gpt2", tokenizer_files)
    texts = [f"Document {n} says {n**3 % 997}. " * (10 + n % 30) for n in range(900)]
    Path("corpus").mkdir()
    for part in range(2):
        lines = (json.dumps({"text": text}) + "\n" for text in texts[450 * part :][:450])
        Path(f"corpus/{part}.jsonl.gz").write_bytes(gzip.compress("".join(lines).encode()))
    return texts


def texts_of(prefix):
    documents = IndexedDataset(prefix)
    assert all(documents[n][-1] == END for n in range(len(documents)))
    return [bytes(documents[n][:-1].tolist()).decode() for n in range(len(documents))]


def assert_is_the_trainers_model(folder):
    models.assert_same_logits(models.load(folder), models.load(DATA / "trainer-z2/checkpoint-3"))


def assert_gives_the_true_logits(folder, case):
    truth = load_file(case / "truth.safetensors")
    logits = models.load(folder)(truth["input_ids"]).logits
    torch.testing.assert_close(logits, truth["logits"], rtol=0, atol=1e-4)


def assert_megatron_is_told_to_load(output, folder, origin):
    """Real Megatron resumes by such flags in tests/checkpoint/test_live_megatron.py."""
    flags = shlex.split(output.partition("Run Megatron with:")[2].splitlines()[0])
    assert flags[flags.index("--load") + 1] == str(Path(folder).resolve())
    back = f"{folder}-back"
    convert(folder, back, format="hf")
    models.assert_same_logits(models.load(back), models.load(origin))


def assert_resumes(live, page, piece, case, config, *options):
    """The block loads a checkpoint, from which training repeats the original run's losses."""
    code = Path("block.py").resolve()
    code.write_text(page.take("python", piece))
    assert live.answer("RESULT", "run_block", code, case, Path(config).resolve(), *options) < 1e-4


def assert_is_tuned(adapter, merged, base, lora_run):
    as_saved = PeftModel.from_pretrained(models.load(base), lora_run)
    models.assert_same_logits(adapter, as_saved)
    models.assert_same_logits(merged, as_saved)


@pytest.mark.slow
def test_readme(trainer_run, lora_run, corpus, hub):
    zero = source("gpt2-z3-dp2")
    shutil.copytree(zero, "zero-run")
    shutil.copytree(MEGATRON / "checkpoint", "megatron-run")
    convert(zero, "verl-run", format="verl", dp=2, bundle=True)  # the guides' tests use real ones
    convert(trainer_run, "fsdp-run", format="dcp")
    convert(trainer_run, "model", format="hf")
    hub.push(LLAMA, read_tree(Path("model")))

    with reading("README.md") as page, page.endless("shardmill watch") as watch:
        page.cannot_run("make demo", because="it runs these tests; tests/project runs the demo")
        outputs = page.shell("shardmill preprocess").split("Converted ")
        assert Path("zero-run/latest").read_text() == "on-24-gpus"
        assert len(list(Path("zero-run/on-24-gpus").glob("*_optim_states.pt"))) == 24
        assert len(list(Path("on-16-gpus").glob("*/actor/optim_*.pt"))) == 16
        assert all(verify(zero, folder)["ok"] for folder in ("zero-run", "on-16-gpus", "for-fsdp"))
        assert verify(trainer_run, "for-deepspeed/converted")["ok"]

        assert_gives_the_true_logits("release", MEGATRON)
        origins = {"any-size": "release", "for-megatron": trainer_run, "to-fine-tune": trainer_run}
        for folder, origin in origins.items():
            output = next(part for part in outputs if f"/{folder} (" in part)
            assert_megatron_is_told_to_load(output, folder, origin)

        adapter = PeftModel.from_pretrained(models.load(trainer_run), "adapter")
        assert_is_tuned(adapter, models.load("merged"), trainer_run, lora_run)
        assert texts_of("data/c_text_document") == corpus
        wait_until(lambda: Path("eval/step-500").exists() or watch.poll() is not None)
        assert_is_the_trainers_model("eval/step-500")


def test_resume(live, trainer_run, tmp_path, monkeypatch):
    convert(MEGATRON / "checkpoint", "model", format="hf")
    convert(MEGATRON / "checkpoint", "first/universal")
    saving = "--config", tmp_path / "model", "--save", tmp_path / "run"
    assert live.judge("deepspeed", MEGATRON, tmp_path / "first/universal", *saving)["ok"]
    verl = live.made("make_fsdp", "--writer", "verl", "--dp", 2)
    shutil.copytree(verl / "checkpoint", "rl-run")
    shutil.copytree(MEGATRON / "checkpoint", "megatron-run")

    def train(resume_from_checkpoint):
        arguments = tmp_path / "resumed", "--resume", tmp_path / resume_from_checkpoint
        recorded = json.loads((DATA / "trainer-z2/case.json").read_text())["losses"]
        found = live.answer("LOSSES", "run_trainer", *arguments, ranks=3)
        assert found == pytest.approx(recorded, abs=1e-5)

    with reading("docs/guides/resume.md") as page:
        assert "use a micro-batch of" in page.shell("--set-latest")
        assert_resumes(live, page, "deepspeed.initialize", MEGATRON, "model", "--dp", 4)

        monkeypatch.setenv("GPUS", "3")
        assert page.shell("--if-needed", then='echo "$folder"') == f"{tmp_path}/run/dp3\n"
        assert verify("run", "run/dp3")["ok"]

        page.shell("on-3-gpus")
        page.python("trainer.train", trainer=SimpleNamespace(train=train))

        page.shell("--format verl")
        actor = tmp_path / "rl-on-4-gpus/global_step_3/actor"
        assert live.judge("verl", verl, actor, "--dp", 4)["ok"]

        assert_megatron_is_told_to_load(page.shell("--format megatron"), "any-size", "model")
        assert verify("megatron-run", "any-size")["ok"]


def test_change_framework(live, hub, tokenizer_files):
    shutil.copytree(TITAN / "checkpoint", "run")
    convert("run", "model", format="hf", model=str(TITAN / "config"))
    hub.push(LLAMA, read_tree(Path("model")) | tokenizer_files)
    with reading("docs/guides/change-framework.md") as page:
        assert "exp_avg" in page.shell("shardmill inspect")
        page.shell("--format dcp")
        assert_resumes(live, page, "dcp.load", TITAN, "model", "--dp", 3, "--fsdp")
        page.shell("--format universal")
        assert_resumes(live, page, "load_universal", TITAN, "model")
        assert_megatron_is_told_to_load(page.shell("for-megatron"), "for-megatron", "model")
        assert_megatron_is_told_to_load(page.shell("hf://"), "to-fine-tune", "model")


def test_publish(trainer_run, lora_run, hub, tokenizer_files):
    shutil.copytree(TITAN / "checkpoint", "run")
    hub.push(LLAMA, read_tree(TITAN / "config") | tokenizer_files)
    with reading("docs/guides/publish.md") as page:
        assert " equals " in page.shell("shardmill verify")
        published = page.python('from_pretrained("release")')["model"]
        assert_same_bits(published.state_dict(), models.load(trainer_run).bfloat16().state_dict())

        page.shell("--model meta-llama")
        assert_gives_the_true_logits("my-llama", TITAN)
        assert transformers.AutoTokenizer.from_pretrained("my-llama").eos_token_id == END

        page.shell("--merge-lora")
        names = page.python("PeftModel", base_model=models.load(trainer_run))
        assert_is_tuned(names["tuned"], names["merged"], trainer_run, lora_run)


@pytest.mark.slow
def test_evaluate(trainer_run, tmp_path, monkeypatch):
    with reading("docs/guides/evaluate.md") as page, Daemon(tmp_path) as daemon:
        Path("evaluate.py").write_text(page.take("python", "sys.argv"))
        with page.endless("--on-done") as watch, monkeypatch.context() as variables:
            variables.setenv("SHARDMILL_SERVER", daemon.url)
            assert "watch" in page.shell("--detach")
            report = f"step 500: {models.load(trainer_run).num_parameters()} parameters\n"
            assert report in iter(watch.stdout.readline, "")
        wait_until(Path("shared/step-500").exists)
        assert_is_the_trainers_model("shared/step-500")


@pytest.mark.slow
def test_prepare_data(corpus):
    with reading("docs/guides/prepare-data.md") as page:
        output = page.shell("shardmill preprocess")
        train, valid = (texts_of(f"data/c_{name}text_document") for name in ("", "valid_"))
        assert valid and sorted(train + valid) == sorted(corpus)
        assert train[2][:20] in output

        names = page.python("state_dict", rank=1, world_size=8)
        assert names["batch"]["labels"].shape == (64, 2048)
        assert torch.equal(names["batch"]["labels"][:, :-1], names["batch"]["input_ids"][:, 1:])
        assert names["loader"].step == 1

        arguments = transformers.TrainingArguments(
            "out", max_steps=1, per_device_train_batch_size=1, use_cpu=True, report_to=[]
        )
        model = models.llama(vocab_size=END + 1, num_hidden_layers=1)
        page.python("TokenTrainer", model=model, training_arguments=arguments)
        assert Path("out/checkpoint-1/shardmill_loader.json").exists()

        page.shell("shardmill analyze")
        loader = page.python("Curriculum")["loader"]
        admitted = next(loader)["input_ids"].unique(dim=0)
        assert 0 < len(admitted) < loader.samples_per_epoch / 10


def test_the_python_reference(trainer_run):
    shutil.copytree(trainer_run, "run")
    with reading("docs/python.md") as page:
        page.python("shardmill.convert")
        names = page.python("open_checkpoint")
    assert_is_the_trainers_model("release")
    assert torch.equal(names["weight"], models.tensors_in(trainer_run)[names["name"]])
