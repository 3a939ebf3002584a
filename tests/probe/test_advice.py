"""Advice that is checked against the job: followed as worded, it lets the job finish."""

import pytest

from tests.probe.jobs import probe

CLASSIFIER = """
class Rows(Dataset):
    def __len__(self):
        return 400
    def __getitem__(self, i):
        label = {label}  # label
        return torch.as_tensor(label)

rows, num_classes = Rows(), 4
{more}
for y in DataLoader(rows, 8):
    {step}
    F.cross_entropy(torch.zeros(len(y), num_classes, *y.shape[1:]), y)
"""
OPTION = """
import argparse, sys
sys.argv += ["--n-classes", "4"]
parser = argparse.ArgumentParser()
parser.add_argument("--n-classes", type=int)
args = parser.parse_args()
num_classes = args.n_classes
"""
POSITIONS = """
import sys
sys.argv += ["--max-target-len=4", "--model_max_length", "40"]
nn.Embedding(16, 2)(torch.arange({length}))
"""
BUCKETS = "nn.Embedding(4, 2)(torch.bucketize(y, edges)); y = y.long() * 0"
PAIRS = "[i % 4 + 1, (i + 1) % 4 + 1]"
COLUMNS = "nn.Embedding(3 + 30, 2)(y + offsets); y = y[:, 0]"
MASKS = "torch.tensor([0, 255 if i == 9 else 1])"
FOLDERS = "rows.classes = ['.ipynb_checkpoints', *'abcd']"
SPLITS = "rows.classes = list('abcde'); train = Rows(); train.classes = list('{}')"
READER = "rows.reader = Rows(); rows.reader.class_to_idx = dict.fromkeys(['__MACOSX', *'abcd'])"


def classifier(label, more="", step="pass"):
    return CLASSIFIER.format(label=label, more=more, step=step)


def advice(tmp_path, source):
    job = probe(tmp_path, source)
    return probe(tmp_path, source, trace_from=0) if job.finding.trace_from is not None else job


# The job, words of its fix, and the edit that those words ask for.
CASES = {
    "from 1": (classifier("i % 4 + 1"), "Subtract 1", ("i % 4 + 1", "i % 4 + 1 - 1")),
    "a 0 that no early batch holds": (
        classifier("i % 4 + 1 if i < 399 else 0"),
        "Raise num_classes from 4 to at least 5",
        ("Rows(), 4", "Rows(), 5"),
    ),
    "a count with something taken off": (
        classifier(
            "i % 6", "kinds = {rows[i].item(): 0 for i in range(9)}\nnum_classes = len(kinds) - 2"
        ),
        "Remove the subtraction of 2 at train.py:",
        ("len(kinds) - 2", "len(kinds)"),
    ),
    "a larger label later on": (
        classifier("i % 5 if i < 300 else 6"),
        "at least 7",
        ("Rows(), 4", "Rows(), 7"),
    ),
    "a lookup table": (
        classifier(
            "4 if i == 301 else i % 4", "table = torch.tensor([1, 0, 3, 2, 99])", "y = table[y]"
        ),
        "Give entry 4 of that table a class from 0 to 3",
        ("2, 99]", "2, 3]"),
    ),
    "an option": (classifier("i % 5", OPTION), "Raise --n-classes from 4", ('"4"]', '"5"]')),
    "background": (
        classifier("i % 4 + 1", step="y[0] = 0"),
        "Raise num_classes from 4 to at least 5",
        ("Rows(), 4", "Rows(), 5"),
    ),
    "a language model": (
        classifier("i % 5", "model = nn.ModuleDict({'wte': nn.Embedding(num_classes, 2)})"),
        "raise num_classes from 4 to at least 5",
        ("Rows(), 4", "Rows(), 5"),
    ),
    "a vocabulary that starts after two special ids": (
        classifier("i % 4 + 2", "words = set('abcd')", "nn.Embedding(len(words), 2)(y); y *= 0"),
        "Add 2 to the size at train.py:",
        ("len(words)", "len(words) + 2"),
    ),
    "an input past the last boundary": (
        classifier("i / 399", "edges = torch.tensor([0.2, 0.4, 0.6, 0.99])", BUCKETS),
        "give them a bucket: raise num_embeddings from 4 to at least 5",
        ("Embedding(4", "Embedding(5"),
    ),
    "a setting that decides the ids too": (
        classifier("i % num_classes + 1", step="nn.Embedding(num_classes, 2, 0)(y); y *= 0"),
        "Add 1 to the size at train.py:",
        ("Embedding(num_classes", "Embedding(num_classes + 1"),
    ),
    "a word that the vocabulary lacks": (
        classifier("known.get(i % 4, -1)", "known = {0: 0, 1: 1, 2: 2}", "nn.Embedding(3, 2)(y)"),
        "use 3 in place of -1, and give the table 4 rows",
        ("-1)", "0)"),
    ),
    "columns that share one table": (
        classifier("[i % 3, i % 31]", "offsets = torch.tensor([0, 3])", COLUMNS),
        "Size each column by its largest id plus 1",
        ("3 + 30", "3 + 31"),
    ),
    "lengths as positions": (
        "for n in DataLoader([1, 2, 3, 4] * 20, 8):\n    torch.ones(8, 4)[torch.arange(8), n]",
        "subtract 1 where you index with them",
        ("(8), n]", "(8), n - 1]"),
    ),
    "rows without a match": (
        classifier("0", step="y = torch.arange(len(y))"),
        "Give each row's match a column",
        ("Rows(), 4", "Rows(), 8"),
    ),
    "one output for two classes": (
        classifier("i % 2", "num_classes = 1"),
        "To keep one score, use BCEWithLogitsLoss",
        ("num_classes = 1", "num_classes = 2"),
    ),
    "a length option": (
        POSITIONS.format(length="min(30, int(sys.argv[-1]))"),
        "Set --model_max_length to 16 or less",
        ('"40"', '"16"'),
    ),
    "-1 in a uint16 mask": (
        classifier("[1, 65535 if i % 9 == 8 else 0]"),
        "Pass ignore_index=65535",
        (":]), y)", ":]), y, ignore_index=65535)"),
    ),
    "-100 in a uint16 token file": (
        classifier("65436 if i == 9 else 0", step="nn.Embedding(4, 2)(y)"),
        "replace it with an id from 0 to 3",
        ("65436", "3"),
    ),
    "a negative id in one row": (
        classifier("-3 if i == 21 else 0", step="nn.Embedding(4, 2)(y)"),
        "Correct or drop sample 21",
        ("-3 if", "3 if"),
    ),
    "an id a little past sparse ones": (
        classifier(
            "42 if i == 21 else i % 4 * 12", "rows_ = 37", "nn.Embedding(rows_, 2)(y); y *= 0"
        ),
        "Raise rows_ from 37 to at least 43",
        ("rows_ = 37", "rows_ = 43"),
    ),
    "a subtraction": (classifier("i % 4 - 1"), "remove the subtraction", ("i % 4 - 1", "i % 4")),
    "one bad row": (
        classifier("77 if i == 21 else i % 4"),
        "Correct or drop sample 21",
        ("77 if", "1 if"),
    ),
    "one mask of 0 and 255": (
        classifier(MASKS, "num_classes = 2"),
        "`mask > 0`",
        (MASKS, f"({MASKS} > 0).long()"),
    ),
    "a stray folder that a reader lists": (
        classifier("i % len(self.reader.class_to_idx)", READER),
        "Delete __MACOSX",
        ("'__MACOSX', ", ""),
    ),
    "a class that one split lacks": (
        classifier("i % len(self.classes)", SPLITS.format("abde")),
        "the same classes: remove c here",
        ("abcde", "abde"),
    ),
    "a stray folder": (
        classifier("i % len(self.classes)", FOLDERS),
        "Delete .ipynb_checkpoints",
        ("'.ipynb_checkpoints', ", ""),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_advice_ends_the_crash(tmp_path, name):
    source, words, edit = CASES[name]
    assert words in advice(tmp_path, source).cause.fix
    assert probe(tmp_path, source.replace(*edit)).all("finding") == []


@pytest.mark.parametrize(
    ("source", "withheld"),
    [
        (classifier("torch.tensor([0, 1, 255])", "num_classes = 2"), "mask > 0"),
        (classifier("-1 if i == 9 else i % 4"), "remove the subtraction"),
        (classifier("i % 5 - 1"), "already start at 0"),
        (classifier("i % 5", SPLITS.format("abcd")), "mismatched"),
        (classifier("i % 5 if i < 399 else 65535"), "65536"),
        (POSITIONS.format(length=50), "--model_max_length"),
        (classifier("i % 4 + 1", "rows.classes = list('abcde')"), "Subtract 1"),
        (
            classifier("i % 4 + 1", step="F.nll_loss(torch.ones(8, 4), y, ignore_index=0)"),
            "Subtract",
        ),
        (
            classifier(PAIRS, step="F.ctc_loss(torch.ones(5, 8, 4), y, [5] * 8, [2] * 8)"),
            "Subtract",
        ),
        (classifier(PAIRS, "table = nn.Embedding(5, 2)", "table(y)"), "Subtract"),
    ],
)
def test_a_near_miss_does_not_get_it(tmp_path, source, withheld):
    assert withheld not in advice(tmp_path, source).cause.fix


def test_a_dataset_that_fails_when_read_again_costs_only_its_own_facts(tmp_path):
    job = advice(tmp_path, classifier("i % 4 + 1 if i < 100 else 1 / 0"))
    assert job.finding.facts.surveyed is None and "at least 5" in job.cause.fix


TINY = "hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8"
TOKENIZER = """
words = "[PAD] [UNK] [CLS] [SEP] [MASK] a b".split()
tok = T.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
"""
MODELS = {
    "positions": (
        f"c = T.RobertaConfig(vocab_size=9, max_position_embeddings=12, {TINY})\n"
        "T.RobertaModel(c)(torch.full((1, 12), 5), token_type_ids=torch.zeros(1, 12).long())",
        "max_length=10",
        (", 12)", ", 10)"),
    ),
    "positions, where the model looks up the segments itself": (
        f"c = T.RobertaConfig(vocab_size=9, max_position_embeddings=12, {TINY})\n"
        "T.RobertaModel(c)(torch.full((1, 12), 5))",
        "max_length=10",
        (", 12)", ", 10)"),
    ),
    "an added token": (
        f"model = T.BertModel(T.BertConfig(vocab_size=9, {TINY}))\nmodel(torch.tensor([[1, 9]]))",
        "resize_token_embeddings",
        ("model(torch", "model.resize_token_embeddings(10); model(torch"),
    ),
    "labels as decoder input": (
        "c = T.T5Config(vocab_size=9, d_model=8, num_layers=1, decoder_start_token_id=0)\n"
        "y = torch.tensor([[4, -100]])\n"
        "T.T5ForConditionalGeneration(c)(torch.tensor([[3]]), decoder_input_ids=y, labels=y)",
        "Leave decoder_input_ids out",
        ("decoder_input_ids=y, ", ""),
    ),
    "padding in generate": (
        f"model = T.LlamaForCausalLM(T.LlamaConfig(vocab_size=9, eos_token_id=2, {TINY}))\n"
        "model.generate(torch.ones(2, 2).long(), max_new_tokens=4, pad_token_id=9,"
        " prefix_allowed_tokens_fn=lambda row, ids: [2 + row])",
        "pad_token_id=tokenizer.eos_token_id",
        ("pad_token_id=9", "pad_token_id=2"),
    ),
    "positions, with padding on the left": (
        f"c = T.RobertaConfig(vocab_size=9, max_position_embeddings=12, {TINY})\n"
        "T.RobertaModel(c)(torch.tensor([[1] * 3 + [5] * 11, [5] * 14])[:, -14:])",
        "max_length=10",
        ("-14:", "-10:"),
    ),
    "blocks of one text": (
        "model = T.GPT2Model(T.GPT2Config(vocab_size=9, n_positions=8, n_embd=4, n_head=1))\n"
        "for ids in DataLoader(torch.arange(120).remainder(9).view(-1, 12), 2): model(ids)",
        "every sample is cut or padded to, so that the model gets 8 positions",
        ("-1, 12", "-1, 8"),
    ),
    "labels padded with -1": (
        "c = T.T5Config(vocab_size=9, d_model=8, num_layers=1, decoder_start_token_id=0)\n"
        "T.T5ForConditionalGeneration(c)(torch.tensor([[3]]), labels=torch.tensor([[4, -1, -1]]))",
        "Pad the labels with -100",
        ("-1, -1", "-100, -100"),
    ),
    "unlabelled tokens": (
        f"model = T.BertForTokenClassification(T.BertConfig(vocab_size=9, {TINY}))\n"
        "for y in DataLoader(torch.tensor([[-1, 0, 1]] * 8), 4): model(y.abs().sign(), labels=y)",
        "Map the label -1 to -100",
        ("[[-1,", "[[-100,"),
    ),
    "more classes than a checkpoint's": (
        "import tempfile; folder = tempfile.mkdtemp()\n"
        f"c = T.BertConfig(vocab_size=9, id2label={{0: 'no', 1: 'yes'}}, {TINY})\n"
        "T.BertForSequenceClassification(c).save_pretrained(folder)\n"
        "model = T.BertForSequenceClassification.from_pretrained(folder)\n"
        "for y in DataLoader([0, 1, 2] * 9, 3): model(torch.ones(3, 2).long(), labels=y)",
        "num_labels=3 and ignore_mismatched_sizes=True",
        (
            "from_pretrained(folder",
            "from_pretrained(folder, num_labels=3, ignore_mismatched_sizes=True",
        ),
    ),
    "names that are numbered from 1": (
        "names = {1: 'no', 2: 'yes'}\n"
        f"config = T.BertConfig(vocab_size=9, id2label=names, {TINY})\n"
        "model = T.BertForSequenceClassification(config)\n"
        "for y in DataLoader([*names] * 9, 2): model(torch.ones(2, 2).long(), labels=y)",
        "from 0 to 1 in label2id, in id2label",
        ("{1: 'no', 2:", "{0: 'no', 1:"),
    ),
    "a tokenizer's size without its added tokens": (
        f"{TOKENIZER}tok.add_tokens(['new'])\n"
        f"model = T.BertModel(T.BertConfig(vocab_size=tok.vocab_size, {TINY}))\n"
        "model(**tok('a new', return_tensors='pt'))",
        "Use len(tok) in place of tok.vocab_size",
        ("tok.vocab_size", "len(tok)"),
    ),
    "a table that is smaller than its tokenizer": (
        f"{TOKENIZER}model = T.BertModel(T.BertConfig(vocab_size=4, {TINY}))\n"
        "model(**tok('a', return_tensors='pt'))",
        "raise vocab_size from 4 to at least 7",
        ("vocab_size=4", "vocab_size=7"),
    ),
    "an unlabelled row": (
        f"model = T.BertForSequenceClassification(T.BertConfig(vocab_size=9, {TINY}))\n"
        "for y in DataLoader([0, 1, -1, 1], 4): model(torch.ones(4, 2).long(), labels=y)",
        "map that label to -100",
        ("-1,", "-100,"),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_advice_in_the_terms_of_transformers_ends_the_crash(tmp_path, name):
    body, words, edit = MODELS[name]
    source = "import transformers as T\n" + body
    assert words in probe(tmp_path, source).cause.fix
    assert probe(tmp_path, source.replace(*edit)).all("finding") == []


def test_a_void_value_that_the_dataset_renumbers_is_not_taken_for_a_class(tmp_path):
    more = f"""
import numpy as np
from PIL import Image
path = {str(tmp_path / "mask.png")!r}
Image.fromarray(np.uint8([[0, 1], [2, 255]])).save(path)
num_classes = 3
"""
    label = "np.searchsorted([0, 1, 2, 255], np.array(Image.open(path)))"
    cause = advice(tmp_path, classifier(label, more)).cause
    assert cause.open_question and cause.fix.startswith("If 255 marks void")


def test_positions_that_count_from_1_are_no_long_input(tmp_path):
    source = "length = 8\npos_emb = nn.Embedding(length, 2)\npos_emb(torch.arange(1, length + 1))"
    assert "one row more than the input has positions" in advice(tmp_path, source).cause.fix


def test_more_classes_is_not_sure_advice_until_the_dataset_has_been_read(tmp_path):
    cause = advice(tmp_path, "F.cross_entropy(torch.zeros(2, 4), torch.tensor([1, 4]))").cause
    assert cause.open_question and cause.fix.startswith("Only this batch was seen")


def test_padding_beside_another_ignored_value_is_no_damaged_record(tmp_path):
    source = """
rows = [torch.arange(2 + n % 3) for n in range(200)]
for y in DataLoader(rows, 4, collate_fn=lambda b: nn.utils.rnn.pad_sequence(b, True, -1)):
    F.cross_entropy(torch.zeros(4, 4, y.size(1)), y, ignore_index=0)
"""
    cause = advice(tmp_path, source).cause
    assert cause.summary == "The batch is padded with -1, but the loss ignores 0."
    assert cause.open_question == "whether 0 is a class"


TRAINED_ON = "train_loader = DataLoader(torch.arange(400) % 4, 8)"
OTHER_HEAD = "model = nn.ModuleDict(dict(colour=nn.Linear(9, 4), shape=nn.Linear(9, 5)))"
OTHER_TABLE = "model = nn.ModuleDict(dict(users=nn.Embedding(50, 2), films=nn.Embedding(80, 2)))"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (classifier("i % 4 + i // 200"), "only in the part of the data that holds sample 203"),
        (classifier("[i % 4 + i // 200] * 2"), "only in the part of the data"),
        (classifier("i % 4 + 1", TRAINED_ON), "subtract 1 from the labels only in rows"),
        (classifier("i % 3 + 4", TRAINED_ON), "If rows is meant to hold unseen classes"),
        (classifier("i % 5", OTHER_HEAD), "If they are meant for `shape`"),
        (classifier("i % 77", OTHER_TABLE, "model.users(y); y *= 0"), "meant for `films`"),
    ],
)
def test_a_larger_layer_is_no_sure_advice_where_it_would_hide_a_mix_up(tmp_path, source, words):
    cause = advice(tmp_path, source).cause
    assert cause.open_question and words in cause.fix


@pytest.mark.parametrize("label", ["i // 80", "i % 4 if i < 320 else 4"])
def test_a_class_that_is_only_stored_last_is_a_class(tmp_path, label):
    cause = advice(tmp_path, classifier(label)).cause
    assert not cause.open_question and cause.fix.startswith("Raise num_classes from 4")
