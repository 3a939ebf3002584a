"""transformers: the model, its tokenizer and a running `generate`."""

from __future__ import annotations

from typing import Any

from ..checks.requirement import Requirement
from ..context.job_objects import JobObjects
from ..context.names import is_dense_tensor
from ..protocol.records import JobSettings
from ..tensors import equal, first_true


def add_settings(settings: JobSettings, job: JobObjects, need: Requirement) -> None:
    scopes = [scope.names for scope in job.scopes if scope.package == "transformers"]
    settings.resizable = any(hasattr(type(each), "resize_token_embeddings") for each in job.modules)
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


def tokenizer_of(job: JobObjects) -> Any:
    """None where the job has several that differ: decoding with the wrong one would mislead."""
    found = job.instances("PreTrainedTokenizerBase")
    for model in job.instances("SentenceTransformer") + job.instances("CrossEncoder"):
        found.append(model.tokenizer)
    return found[0] if len({(type(each), len(each)) for each in found}) == 1 else None
