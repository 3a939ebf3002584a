"""transformers: a sample's text, decoded by the job's own tokenizer."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from torch import Tensor

from ..checks.requirement import Requirement
from ..context.job_objects import JobObjects
from ..context.names import is_dense_tensor
from ..context.settings_in_use import TOKEN_TABLE
from ..protocol.pinpoint import Pinpoint
from ..tensors import equal, first_true
from .hugging_face import tokenizer_of

CONTEXT = 12  # tokens on each side
LONGEST = 300


class DecodedText(NamedTuple):
    token: str | None = None
    excerpt: str | None = None
    passage: str | None = None  # a part of it that has no special token, to search for
    input: int | None = None
    generated: int | None = None


def read_text(
    job: JobObjects, need: Requirement, pinpoint: Pinpoint, sample: dict[Any, Tensor]
) -> DecodedText:
    """`sample` holds the sample's own tensors, where it is known."""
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
