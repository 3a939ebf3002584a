"""The mistakes that people really make, on real pretrained models, through the real command."""

import pytest
from huggingface_hub import snapshot_download

from tests.support import run_script

pytestmark = pytest.mark.slow

GPT2, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"


def downloaded(name):
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def diagnose(folder, source, model):
    report = run_script(folder, source, env={"MODEL": downloaded(model)})[1]
    return report["pinpoint"], report["events"][0]["causes"][0]


def test_a_pad_token_added_without_resizing(tmp_path):
    source = """
        import os
        from torch.utils.data import DataLoader
        from transformers import AutoModelForCausalLM, AutoTokenizer
        tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL"])
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"]).cuda()
        def collate(texts):
            return tokenizer(texts, padding=True, return_tensors="pt")
        for batch in DataLoader(["one two three", "one"], 2, collate_fn=collate):
            model(**batch.to("cuda"))
    """
    found, cause = diagnose(tmp_path, source, GPT2)
    assert (found["index"], found["value"], found["limit"]) == ([1, 1], 50257, 50257)
    assert (found["module"], found["site"]["line"], found["origin"]) == (
        "transformer.wte",
        10,
        None,
    )
    assert cause["id"] == "vocab-mismatch" and "resize_token_embeddings" in cause["fix"]


def test_generating_past_the_context(tmp_path):
    source = """
        import os, torch
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained(os.environ["MODEL"]).cuda()
        prompt = torch.arange(1000, 2021).cuda()[None]
        model.generate(prompt, min_new_tokens=8, max_new_tokens=8, do_sample=False)
    """
    found, cause = diagnose(tmp_path, source, GPT2)
    assert (found["value"], found["limit"], found["module"]) == (1024, 1024, "transformer.wpe")
    assert (found["site"]["line"], found["sample"]) == (5, None)
    assert cause["id"] == "sequence-too-long" and "within 1024" in cause["fix"]


def test_a_label_past_num_labels_under_trainer(tmp_path):
    source = """
        import os
        from transformers import AutoModelForSequenceClassification as Classifier
        from transformers import AutoTokenizer, Trainer, TrainingArguments
        tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL"])
        model = Classifier.from_pretrained(os.environ["MODEL"], num_labels=2)
        data = [
            {**tokenizer("very " * (i % 3) + "good"), "label": 2 if i == 11 else i % 2}
            for i in range(16)
        ]
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, report_to=[])
        Trainer(model, arguments, train_dataset=data, processing_class=tokenizer).train()
    """
    found, cause = diagnose(tmp_path, source, BERT)
    assert (found["op"], found["value"], found["limit"]) == ("cross_entropy", 2, 2)
    assert found["sample"] == 11 and found["global_step"] == found["step"]
    assert cause["id"] == "label-range" and "num_labels" in cause["fix"]
