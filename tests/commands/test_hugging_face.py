"""`check` and `diff` on a real Trainer with LoRA, `datasets` and Hydra, from a cold cache."""

import json

import pytest
from execution.jobs import snapshot

from buglab.cli import main

pytestmark = pytest.mark.slow

TRAIN = """
import hydra
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer,
    TrainingArguments, set_seed,
)

@hydra.main(config_path=".", config_name="config", version_base=None)
def main(config):
    set_seed(0)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate("abcd")}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")

    def encode(row):
        ids = tokenizer(row["text"])["input_ids"]
        return {"input_ids": ids, "labels": ids}

    rows = load_dataset("json", data_files="rows.jsonl", cache_dir="cache")["train"].map(encode)
    model = LlamaForCausalLM(LlamaConfig(
        vocab_size=4, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    ))
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    arguments = TrainingArguments(
        "out", max_steps=4, per_device_train_batch_size=2, learning_rate=config.rate, save_steps=2,
        save_total_limit=1, use_cpu=True, report_to=[], disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    assert AutoTokenizer.from_pretrained("out")("b c")["input_ids"] == [1, 2]

main()
"""


@pytest.fixture
def project(isolation, write_script, tmp_path, monkeypatch, run_commands_on, runner):
    run_commands_on(runner)
    write_script(TRAIN, "project/train.py")
    write_script("rate: 0.01", "project/config.yaml")
    write_script("mine", "project/out/tokenizer.json")
    rows = (json.dumps({"text": " ".join(text)}) for text in ("abcd", "bcda", "cdab", "dabc"))
    write_script("\n".join(rows), "project/rows.jsonl")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "downloads"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path / "project")
    before = snapshot(tmp_path / "project")
    yield tmp_path / "project"
    (tmp_path / "project/new.py").unlink(missing_ok=True)
    assert snapshot(tmp_path / "project") == before


def test_check_passes(project, capsys):
    assert main(["check", "train.py"]) == 0, capsys.readouterr()


def test_an_edit_that_misses_the_cache_is_no_difference(project, capsys):
    (project / "new.py").write_text(TRAIN.replace('"labels": ids', '"labels": list(ids)'))
    assert main(["diff", "train.py", "new.py"]) == 0, capsys.readouterr()
