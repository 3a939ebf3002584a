"""Jobs in real libraries: the user's own row is shown, and the advice, followed, ends the crash."""

import os
import sys

import pytest

from cudatriage import views
from cudatriage.diagnosis import signature_files
from cudatriage.diagnosis.from_runs.finding_report import explain
from tests.probe.jobs import probe, trace

pytestmark = pytest.mark.slow

TEXT = """
import os, random, datasets, tokenizers, transformers as T
os.chdir(os.path.dirname(__file__))
datasets.disable_progress_bars()
WORDS = [f"w{n}" for n in range(60)]
vocabulary = {word: n for n, word in enumerate(["[UNK]", "[PAD]", "[EOS]", *WORDS])}
core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tok = T.PreTrainedTokenizerFast(
    tokenizer_object=core, unk_token="[UNK]", pad_token="[PAD]", eos_token="[EOS]"
)
random.seed(0)
texts = [" ".join(random.choices(WORDS, k=10)) for _ in range(24)]
SMALL = dict(vocab_size=63, num_hidden_layers=1, num_attention_heads=1, hidden_size=8)
BERT = dict(SMALL, intermediate_size=8, max_position_embeddings=16)
GPT = dict(SMALL, n_positions=16, bos_token_id=2, eos_token_id=2, pad_token_id=1)
RUN = dict(output_dir="out", report_to="none", save_strategy="no", num_train_epochs=1, use_cpu=True)
"""
ADDED = """
tok.add_tokens(["<tool>"])
texts[17] = texts[17].replace(" ", " <tool> ", 1)
"""
ROWS = ("texts[17]", "raw[17]")
LONG = 'texts[17] += " w1" * 20\n'
TRAINER = """
raw = datasets.Dataset.from_dict(dict(
    text=texts, label=[-1 if n == 17 else n % 2 for n in range(24)], id=[f"d{n}" for n in range(24)]
))
model = T.BertForSequenceClassification(T.BertConfig(**BERT))
T.Trainer(
    model,
    T.TrainingArguments(**RUN),
    eval_dataset=raw.shuffle(seed=1).map(lambda row: tok(row["text"])),
    processing_class=tok,
).evaluate()
"""
SFT = """
import peft, trl
raw = datasets.Dataset.from_dict(dict(text=texts))
model = T.GPT2LMHeadModel(T.GPT2Config(**GPT))
# resize
config = trl.SFTConfig(**RUN, bf16=False, max_length=64, loss_type="nll")
lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
trl.SFTTrainer(model, config, train_dataset=raw, processing_class=tok, peft_config=lora).train()
"""
ENCODE = """
import sentence_transformers as S
T.BertModel(T.BertConfig(**BERT)).save_pretrained("m"); tok.save_pretrained("m")
encoder = S.SentenceTransformer("m", device="cpu")
# resize
encoder.encode(texts, batch_size=4)
"""


@pytest.mark.parametrize(
    ("odd", "prepare", "line"),
    [
        ("rows[9]['label'] = -1", "raw.shuffle(seed=1).map(lambda row: tok(row['text']))", 10),
        (
            "tok.add_tokens(['<tool>']); rows[17]['text'] += ' <tool> w1'",
            "raw.map(lambda row: tok(row['text'])).shuffle(seed=1)",
            18,
        ),
    ],
)
def test_trainers_copy_leads_back_to_the_line_of_the_file(tmp_path, odd, prepare, line):
    script = f"""
import json
rows = [dict(text=text, label=n % 2) for n, text in enumerate(texts)]
{odd}
with open("rows.jsonl", "w") as out: out.writelines(json.dumps(row) + "\\n" for row in rows)
raw = datasets.load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="cache")
model = T.BertForSequenceClassification(T.BertConfig(**BERT))
data = {prepare}
T.Trainer(model, T.TrainingArguments(**RUN), eval_dataset=data, processing_class=tok).evaluate()
"""
    source = probe(tmp_path, TEXT + script).pinpoint.source
    assert (source.files[0].rpartition("/")[2], source.line) == ("rows.jsonl", line)


def test_trainers_shuffled_copy_leads_back_to_the_users_row(tmp_path):
    job = probe(tmp_path, TEXT + TRAINER)
    source = job.pinpoint.source
    assert (source.entries, source.ids, source.is_copy) == (ROWS, {"id": "d17"}, True)
    assert source.loader == "Trainer's eval_dataset" and job.pinpoint.sample != 17
    assert "transformers" in job.pinpoint.library_site.file


def test_the_token_is_marked_and_its_text_is_shared_only_when_asked(tmp_path):
    job = probe(tmp_path, TEXT + ADDED + SFT)
    source, report = job.pinpoint.source, explain(job.finding, signature_files.load())
    assert (source.token, source.entries) == ("<tool>", ROWS)
    start = source.excerpt.partition(">>><tool><<<")[2][:20].strip()
    for format in ("html", "markdown"):
        assert start not in views.render(report, format)
        assert start in views.render(report, format, redact=False)


def test_generate_names_the_input_the_token_and_the_librarys_line(tmp_path):
    source = """
model = T.GPT2LMHeadModel(T.GPT2Config(**GPT))
tok.padding_side = "left"
prompts = ["w1 w2", texts[3], "w3"]
model.generate(**tok(prompts, padding=True, return_tensors="pt"), min_new_tokens=9, max_length=30)
"""
    job = trace(tmp_path, TEXT + source)
    found = job.pinpoint
    assert (found.source.input, found.source.generated) == (1, 7)
    assert "prompts[1]" in found.source.entries
    assert "transformers" in found.origin.library_site.file
    assert job.cause.id == "sequence-too-long"


def test_an_overflow_inside_a_model_names_the_layer(tmp_path):
    source = """
model = T.LlamaForCausalLM(T.LlamaConfig(**BERT)).half()
model.model.layers[0].mlp.up_proj.weight.data.fill_(6e4)
model.model.layers[0].post_attention_layernorm.weight.data.fill_(50)
model.generate(torch.tensor([[5, 6]]), do_sample=True, max_new_tokens=2)
"""
    job = trace(tmp_path, TEXT + source)
    assert job.pinpoint.origin.module == "model.layers.0.mlp.up_proj"
    assert job.cause.fix == "Load the model in bfloat16 or float32."


GRAPHS = """
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv
edges = torch.tensor([[0, 1, 2], [1, 2, 0]])
graphs = [Data(torch.ones(3, 2), edges + (n == 7)) for n in range(8)]
for batch in DataLoader(graphs, 4): GCNConv(2, 2)(batch.x, batch.edge_index)
"""
SEGMENTS = """
import {package} as lib
masks = torch.arange(8 * 32 * 32).view(8, 1, 32, 32) % 3
masks[5, 0, 0, 0] = {value}
net, loss = {net}, {loss}
for y in DataLoader(masks, 4): loss(net(y.float()), y)
"""
MONAI = {
    "package": "monai",
    "net": "lib.networks.nets.UNet(2, 1, out_channels=3, channels=(2, 2), strides=(2,))",
    "loss": "lib.losses.DiceLoss(to_onehot_y=True)",
}
SMP = {
    "package": "segmentation_models_pytorch",
    "net": "lib.Unet('resnet18', encoder_weights=None, in_channels=1, classes=3)",
    "loss": "lib.losses.DiceLoss('multiclass')",
}
DETECTOR = """
from torchvision.models import detection
model = detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3)
target = dict(boxes=torch.tensor([[2.0, 2, 30, 30]]), labels=torch.tensor([3]))
model([torch.rand(3, 32, 32)] * 2, [target] * 2)
"""
TIMM = """
import timm
model = timm.create_model("test_resnet", num_classes=3)
for y in DataLoader(range(4), 4): F.cross_entropy(model(torch.rand(4, 3, 32, 32)), y)
"""
# The job, words of its fix, and the edits that those words ask for.
CASES = {
    "peft": (
        TEXT + ADDED + SFT,
        "resize_token_embeddings(64) after adding tokens, and before the adapter is added. "
        "Pass modules_to_save=['wte', 'lm_head']",
        ("# resize", "model.resize_token_embeddings(64)"),
        ("fan_in_", "modules_to_save=['wte', 'lm_head'], fan_in_"),
    ),
    "trl": (TEXT + LONG + SFT, "Set max_length in SFTConfig to 16", ("length=64", "length=16")),
    "sentence_transformers": (
        TEXT + ADDED + ENCODE,
        "encoder[0].auto_model.resize_token_embeddings(64)",
        ("# resize", "encoder[0].auto_model.resize_token_embeddings(64)"),
    ),
    "torch_geometric": (GRAPHS, "edge_index from 0 to 2", (" + (n == 7)", "")),
    "monai": (
        SEGMENTS.format(value=3, **MONAI),
        "real class: raise the network's out_channels from 3 to at least 4",
        ("out_channels=3", "out_channels=4"),
    ),
    "monai.losses": (
        SEGMENTS.format(value=255, **MONAI),
        "Pass ignore_index=255 to DiceLoss",
        ("y=True", "y=True, ignore_index=255"),
    ),
    "segmentation_models_pytorch": (
        SEGMENTS.format(value=255, **SMP),
        "Pass ignore_index=255 to DiceLoss",
        ("'multiclass'", "'multiclass', ignore_index=255"),
    ),
    "torchvision": (DETECTOR, "num_classes from 3 to at least 4, counting the", ("=3)", "=4)")),
    "timm": (TIMM, "Raise num_classes from 3 to at least 4", ("=3)", "=4)")),
}


# PyPI has no torchvision for a CPU build of torch, so these run in a Python of their own.
NEED_TORCHVISION = ("segmentation_models_pytorch", "torchvision", "timm")
VISION_PYTHON = os.environ.get("CUDATRIAGE_VISION_PYTHON")


def advice(tmp_path, source, python):
    job = probe(tmp_path, source, python=python)
    if job.finding.trace_from is None:
        return job
    return probe(tmp_path, source, python=python, trace_from=0)


@pytest.mark.parametrize("package", CASES)
def test_the_advice_ends_the_crash(tmp_path, package):
    python = VISION_PYTHON if package in NEED_TORCHVISION else sys.executable
    if not python:
        pytest.skip(f"set CUDATRIAGE_VISION_PYTHON to a Python that has {package} and cudatriage")
    source, words, *edits = CASES[package]
    assert words in advice(tmp_path, source, python).cause.fix
    for edit in edits:
        source = source.replace(*edit)
    assert probe(tmp_path, source, python=python).all("finding") == []


TINY_BERT = "T.BertModel(T.BertConfig(**BERT))"
NEAR_MISSES = {
    "an id of another tokenizer": (f"{TINY_BERT}(torch.tensor([[70]]))", "resize_token"),
    "a model with no adapter": (
        ADDED + f"{TINY_BERT}(torch.tensor([[63]]))",
        "modules_to_save",
    ),
    "a pad_token_id that is not the bad id": (
        "T.GPT2LMHeadModel(T.GPT2Config(**GPT)).generate(torch.tensor([[5, 64]]), max_length=4)",
        "pad_token_id",
    ),
    "-100 in the encoder's input": (
        "c = T.T5Config(vocab_size=9, d_model=8, num_layers=1, decoder_start_token_id=0)\n"
        "T.T5ForConditionalGeneration(c)(torch.tensor([[-100]]), labels=torch.tensor([[4]]))",
        "decoder_input_ids",
    ),
    "positions that start at 0": (
        "T.GPT2Model(T.GPT2Config(**GPT))(torch.ones(1, 17).long())",
        "max_length=15",
    ),
    "a loss of the user's own": (
        f"out = {TINY_BERT}(torch.ones(2, 2).long()).pooler_output\n"
        "for y in DataLoader([0, -1], 2): F.cross_entropy(out, y)",
        "map that label",
    ),
    "a loss with no ignore_index": (
        SEGMENTS.format(value=255, **MONAI).replace("DiceLoss", "HausdorffDTLoss"),
        "Pass ignore_index",
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_does_not_get_the_advice(tmp_path, name):
    source, withheld = NEAR_MISSES[name]
    assert withheld not in probe(tmp_path, TEXT + source).cause.fix


def test_the_graph_with_the_bad_edge_is_named(tmp_path):
    job = trace(tmp_path, GRAPHS)
    assert job.pinpoint.sample == 7 and "has 3 nodes" in job.cause.summary


def test_encode_names_the_input(tmp_path):
    assert probe(tmp_path, TEXT + ADDED + ENCODE).pinpoint.source.entries == ("texts[17]",)
