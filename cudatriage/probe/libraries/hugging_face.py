"""Adapters for transformers, PEFT, TRL, sentence-transformers, accelerate and datasets."""

from __future__ import annotations

import itertools
import json
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..checks.requirement import Requirement
from ..context.job_objects import JobObjects, attributes, is_a
from ..context.names import is_dense_tensor
from ..hooks.events import file_opened
from ..protocol.pinpoint import Pinpoint
from ..protocol.records import JobSettings
from ..replacing import Function, after_import, replace_function, replace_method
from ..tensors import equal, first_true
from .adapter import TOKEN_TABLE, Adapter, is_from

_BUILD = "load_dataset_builder"
_TRAINING, _EVALUATION = "Trainer's train_dataset", "Trainer's eval_dataset"
CONTEXT = 12  # tokens on each side
LONGEST = 300


class Transformers(Adapter):
    """The model, its tokenizer, a running `generate`, and Trainer."""

    def add_settings(self, settings: JobSettings, job: JobObjects, need: Requirement) -> None:
        scopes = [scope.names for scope in job.scopes if scope.package == "transformers"]
        settings.resizable = any(hasattr(type(m), "resize_token_embeddings") for m in job.modules)
        pads = (getattr(names.get("generation_config"), "pad_token_id", None) for names in scopes)
        settings.generation_pad = next((pad for pad in pads if type(pad) is int), None)
        decoder_inputs: list[Any] = [names.get("decoder_input_ids") for names in scopes]
        settings.is_decoder_input = any(
            is_dense_tensor(ids) and equal(ids, need.tensor) for ids in decoder_inputs
        )
        tokenizer = tokenizer_of(job)
        if tokenizer is not None and need.total is None:
            settings.tokenizer_size = len(tokenizer)
            value = need.tensor[first_true(need.bad)].item()
            settings.is_added_token = value in tokenizer.added_tokens_decoder

    def row_texts(self, job: JobObjects, tensor: Tensor) -> list[str] | None:
        may_be_ids = not tensor.is_floating_point() and tensor.dim() <= 2
        tokenizer = tokenizer_of(job) if may_be_ids else None
        if tokenizer is None or tensor.min() < 0 or tensor.max() >= len(tokenizer):
            return None
        rows = tensor.long().reshape(-1, tensor.size(-1)).tolist()
        return [tokenizer.decode(row, skip_special_tokens=True) for row in rows]

    def global_step(self, trainer: Any) -> int | None:
        state = attributes(trainer).get("state") if _is_trainer(trainer) else None
        return getattr(state, "global_step", None)

    def loader_name(self, job: JobObjects) -> str | None:
        if job.running("transformers", "evaluation_loop", "prediction_loop"):
            is_test = job.running("transformers", "predict")
            return "the dataset given to predict" if is_test else _EVALUATION
        is_training = job.running("transformers", "_inner_training_loop", "training_step")
        return _TRAINING if is_training else None

    def later_loaders(self, job: JobObjects) -> list[tuple[str, Any]] | None:
        if self.loader_name(job) != _TRAINING:
            return None
        loaders = []
        for trainer in filter(_is_trainer, job.instances("Trainer")):
            sets = trainer.eval_dataset if trainer.args.eval_strategy != "no" else {}
            for name in sets if isinstance(sets, dict) else [None]:
                loaders.append((_EVALUATION, trainer.get_eval_dataloader(name)))
        return loaders

    def end_training(self, job: JobObjects) -> bool | None:
        running = job.running("transformers", "_inner_training_loop")
        if running is None:
            return None
        running.names["self"].control.should_training_stop = True
        return True


def _is_trainer(value: Any) -> bool:
    return is_a(value, "Trainer") and is_from(value, "transformers")


def tokenizer_of(job: JobObjects) -> Any:
    """The job's tokenizer, or None where it has several that differ."""
    found = job.instances("PreTrainedTokenizerBase")
    for model in job.instances("SentenceTransformer") + job.instances("CrossEncoder"):
        found.append(model.tokenizer)
    return found[0] if len({(type(each), len(each)) for each in found}) == 1 else None


class Peft(Adapter):
    """PEFT freezes the model, so rows that are added to its tables would never train."""

    def add_settings(self, settings: JobSettings, job: JobObjects, need: Requirement) -> None:
        for model in job.instances("PeftModel")[:1]:
            tables = [model.get_input_embeddings(), model.get_output_embeddings()]
            frozen = [t for t in tables if t and not any(w.requires_grad for w in t.parameters())]
            names = (name for name, each in model.named_modules() if any(each is t for t in frozen))
            if model.training:
                settings.frozen_tables = tuple(name.rpartition(".")[2] for name in names)


class Trl(Adapter):
    """TRL's trainers tokenize and truncate by themselves, as their config says."""

    def add_settings(self, settings: JobSettings, job: JobObjects, need: Requirement) -> None:
        for config in (each.args for each in job.instances("Trainer") if _is_trainer(each)):
            if is_from(config, "trl"):
                names = (name for name in ("max_length", "max_seq_length") if hasattr(config, name))
                settings.length_setting = f"{next(names)} in {type(config).__name__}"


class SentenceTransformers(Adapter):
    """The transformers model lies inside, and the length is an attribute."""

    def add_settings(self, settings: JobSettings, job: JobObjects, need: Requirement) -> None:
        for model in job.instances("SentenceTransformer")[:1]:
            name = job.name_of(model) or "model"
            settings.length_setting = f"{name}.max_seq_length"
            if hasattr(model[0].auto_model, "resize_token_embeddings"):
                settings.resize_on = f"{name}[0].auto_model"


class Accelerate(Adapter):
    """Its dispatching loader loads on the first rank, and sends the batches to the others."""

    def install(self, on_batch: Callable[[Any], None]) -> None:
        def iterate(_iterate: Function, loader: Any) -> Iterator[Any]:
            # The loader has just waited for the device, to hear what the next batch is like.
            for batch in _iterate(loader):
                if loader.state.process_index != 0:
                    on_batch(batch)
                yield batch

        def cover(module: Any) -> None:
            if hasattr(module, "DataLoaderDispatcher"):
                replace_method(module.DataLoaderDispatcher, "__iter__", iterate)

        after_import("accelerate.data_loader", cover)


class Datasets(Adapter):
    def install(self, on_batch: Callable[[Any], None]) -> None:
        def publish_files(build: Function, *args: Any, **options: Any) -> Any:
            """`load_dataset` opens no file that it has a cache of."""
            builder = build(*args, **options)
            for files in (getattr(builder.config, "data_files", None) or {}).values():
                for path in files[:1]:
                    file_opened.publish(str(path))
            return builder

        after_import("datasets.load", lambda module: replace_method(module, _BUILD, publish_files))

    def prepare_replay(self) -> None:
        if module := sys.modules.get("datasets.load"):
            replace_function(module, _BUILD, lambda _, **options: _BuilderInMemory(**options))

    def arrays(self, value: Any) -> list[Any] | None:
        if not (is_a(value, "DatasetInfoMixin") and is_a(value, "Dataset")):
            return None
        return [column.to_numpy() for column in value.data.columns]

    def plain_row(self, dataset: Any, row: int) -> Any:
        return dataset.with_format(None)[row] if is_a(dataset, "DatasetInfoMixin") else None

    def contents(self, value: Any) -> list[Any] | None:
        """A dataset keeps its own digest, which each of Trainer's copies of it shares."""
        own = attributes(value)
        return [own["_fingerprint"]] if "_fingerprint" in own else None


class _BuilderInMemory:
    """Loads local CSV and JSON files as `load_dataset` does, but with no cache to read or write."""

    info = types.SimpleNamespace(dataset_size=None)

    def __init__(self, path: str, data_files: Any, features: Any = None, **options: Any) -> None:
        self._kind, self._features = path, features
        self._files = data_files if isinstance(data_files, dict) else {"train": data_files}
        names = {"sep": "sep", "delimiter": "sep", "column_names": "names", "skiprows": "skiprows"}
        self._options = {names[key]: value for key, value in options.items() if key in names}

    def download_and_prepare(self, **options: Any) -> None:
        """There is nothing to do before `as_dataset`."""

    def as_dataset(self, split: str | None = None, **options: Any) -> Any:
        datasets, pandas = sys.modules["datasets"], sys.modules["pandas"]
        if split is None:
            return datasets.DatasetDict({name: self.as_dataset(name) for name in self._files})
        files = self._files[split]
        paths = map(os.fspath, files if isinstance(files, (list, tuple)) else [files])
        table = pandas.concat(map(self._read, paths), ignore_index=True)
        return datasets.Dataset.from_pandas(table, self._features)

    def _read(self, path: str) -> Any:
        pandas = sys.modules["pandas"]
        if self._kind != "json":
            return getattr(pandas, f"read_{self._kind}")(path, **self._options)
        with open(path, encoding="utf-8") as file:
            text = file.read().strip()
        lines = text if text.startswith("[") else f"[{','.join(filter(None, text.splitlines()))}]"
        return pandas.DataFrame(json.loads(lines))


class DecodedText(NamedTuple):
    token: str | None = None
    excerpt: str | None = None
    passage: str | None = None  # a part of it that has no special token, to search for
    input: int | None = None
    generated: int | None = None


def read_text(
    job: JobObjects, need: Requirement, pinpoint: Pinpoint, sample: dict[Any, Tensor]
) -> DecodedText:
    """Decode a sample's text by the job's own tokenizer. `sample` has its tensors, if known."""
    index = first_true(need.bad)
    tokenizer, text = tokenizer_of(job), _in_generate(job, need)
    if tokenizer is None:
        return text
    if _holds_tokens(job, need, pinpoint, len(tokenizer)) and index:
        ids, at = need.tensor[index[:-1]].tolist(), index[-1]
        token = tokenizer.convert_ids_to_tokens(ids[at]) if 0 <= ids[at] < len(tokenizer) else None
        left, right = ids[max(0, at - CONTEXT) : at], ids[at + 1 : at + 1 + CONTEXT]
        marked = f"{_decoded(tokenizer, left)}>>>{token or ids[at]}<<<{_decoded(tokenizer, right)}"
        is_padding = ids[at] == tokenizer.pad_token_id
        runs = _plain_run(tokenizer, left[::-1])[::-1], _plain_run(tokenizer, right)
        passage = None if is_padding else max((_decoded(tokenizer, run) for run in runs), key=len)
        return text._replace(token=token, excerpt=marked[:LONGEST], passage=passage)
    ids = _input_ids(job, sample, text.input)
    plain = itertools.dropwhile(set(tokenizer.all_special_ids).__contains__, ids)
    start = list(plain)[: 2 * CONTEXT]
    passage = _decoded(tokenizer, _plain_run(tokenizer, start))
    return text._replace(excerpt=_decoded(tokenizer, start)[:LONGEST] or None, passage=passage)


def _holds_tokens(job: JobObjects, need: Requirement, pinpoint: Pinpoint, size: int) -> bool:
    table = (pinpoint.module or "").rpartition(".")[2]
    if pinpoint.op == "embedding" and TOKEN_TABLE.search(table):
        return True
    given: list[Any] = [scope.names.get("input_ids") for scope in job.scopes]
    is_input = any(is_dense_tensor(ids) and equal(ids, need.tensor) for ids in given)
    # A language model's labels are tokens, and it has about as many classes as there are of those.
    return is_input or (need.family == "class-target" and (need.limit or 0) > size / 2)


def _input_ids(job: JobObjects, sample: dict[Any, Tensor], prompt: int | None) -> list[int]:
    """The sample's, or with no sample, those of the one longest input."""
    rows = [ids[0].tolist() for path, ids in sample.items() if "input_ids" in path]
    if rows:
        return max(rows, key=len)
    scope = job.running("transformers", "generate")
    if scope is not None and prompt is not None:
        return list(scope.names["inputs_tensor"][prompt].tolist())
    return []


def _decoded(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode([each for each in ids if 0 <= each < len(tokenizer)]))


def _plain_run(tokenizer: Any, ids: list[int]) -> list[int]:
    """Up to the first special token, past which a packed row holds another text."""
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    return list(itertools.takewhile(lambda each: each >= 0 and each not in special, ids))


def _in_generate(job: JobObjects, need: Requirement) -> DecodedText:
    outer = job.running("transformers", "generate")
    inner = job.running("transformers", "_sample", "_greedy_search", "_beam_search")
    if outer is None or inner is None:
        return DecodedText()
    prompts, so_far = outer.names["inputs_tensor"], inner.names["input_ids"]
    length = inner.names.get("cur_len") if inner.function == "_beam_search" else so_far.shape[1]
    generated = length - outer.names["input_ids_length"]
    # Beams and several answers each repeat their prompt's row.
    has_rows = need.tensor.dim() > 1 and len(need.tensor) == len(so_far)
    row = first_true(need.bad)[0] * len(prompts) // len(so_far) if has_rows else None
    return DecodedText(input=0 if len(prompts) == 1 else row, generated=generated)
