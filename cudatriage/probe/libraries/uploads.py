"""Keeps worthless weights and their metrics off trackers, hubs and object stores."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Callable
from typing import Any

from ..protocol.records import Change
from ..protocol.settings import NO_UPLOADS
from ..replacing import Function, after_import, replace_method
from ..startup.recorder import Recorder

# HF_HUB_OFFLINE would stop the job's downloads too.
HUB_WRITES = """
    create_repo create_branch create_tag create_commit preupload_lfs_files upload_file upload_folder
    upload_large_folder delete_repo delete_branch delete_tag super_squash_history
    batch_bucket_files sync_bucket
""".split()
S3_WRITES = ("Put", "Delete", "Copy", "Create", "Upload", "Complete", "Abort", "Rename")
# Other stores' clients need a real answer, so a write to one fails.
STORE_WRITES = {
    "google.cloud.storage.blob": "Blob._do_upload Blob.rewrite Blob.compose",
    "google.cloud.storage.fileio": "BlobWriter.__init__",
    "google.cloud.storage.bucket": "Bucket.delete_blob Bucket.copy_blob",
    "gcsfs.core": "GCSFileSystem._pipe_file GCSFileSystem._put_file GCSFileSystem._cp_file "
    "GCSFileSystem._rm GCSFileSystem._rm_file GCSFile._initiate_upload",
    **dict.fromkeys(
        ("azure.storage.blob", "azure.storage.blob.aio"),
        "BlobClient.upload_blob BlobClient.stage_block BlobClient.delete_blob",
    ),
}


class _Receipt(str):
    """Stands for the commit or repository that was not made: each field of it is the name."""

    def __getattr__(self, field: str) -> str:
        if field.startswith("_"):
            raise AttributeError(field)
        return str(self)


def switch_off(recorder: Recorder, *, stores_too: bool) -> None:
    """An object store may be the job's only disk, so it stays on where the results may be kept."""
    os.environ.update(NO_UPLOADS)

    def note_change(text: str) -> None:
        recorder.say_once(Change(text))

    def mute(how: Callable[[Any, Any], None], given: Any, module: Any) -> None:
        with recorder.surviving(f"switching off the uploads of {module.__name__}"):
            how(given, module)

    for name, how in (
        ("wandb", _disable_wandb),
        ("comet_ml", _disable_comet),
        ("huggingface_hub.hf_api", _mute_hub),
    ):
        after_import(name, functools.partial(mute, how, note_change))
    if stores_too:
        after_import("botocore.handlers", functools.partial(mute, _mute_s3, note_change))
        for name, methods in STORE_WRITES.items():
            after_import(name, functools.partial(mute, _refuse, methods.split()))


def _disable_wandb(note_change: Callable[[str], None], wandb: Any) -> None:
    """An argument in the job's call would win over the variable."""
    note_change("W&B was disabled.")
    if hasattr(wandb, "init"):  # the job's own `wandb/` folder of logs is importable too
        replace_method(wandb, "init", lambda _init, *a, **k: _init(*a, **{**k, "mode": "disabled"}))


def _disable_comet(note_change: Callable[[str], None], comet: Any) -> None:
    def build(_build: Function, *args: Any, **options: Any) -> None:
        note_change("Comet was disabled.")
        _build(*args, **{**options, "disabled": True})

    replace_method(comet.Experiment, "__init__", build)


def _mute_s3(note_change: Callable[[str], None], handlers: Any) -> None:
    """boto3 and s3fs both ask these handlers for an answer before they send."""

    def skip(model: Any, **more: Any) -> Any:
        if not model.name.startswith(S3_WRITES) or model.name == "CreateSession":
            return None
        note_change("Writes to S3 were skipped.")
        copied = {"ETag": "skipped"}
        answer = dict(copied, UploadId="skipped", CopyPartResult=copied, ResponseMetadata={})
        return types.SimpleNamespace(status_code=200, headers={}), answer

    handlers.BUILTIN_HANDLERS.append(("before-call.s3", skip))


def _refuse(methods: list[str], module: Any) -> None:
    def refuse(*args: object, **options: object) -> None:
        raise PermissionError("cudatriage allows no upload here, since it could not be undone")

    for owner, _, name in (each.partition(".") for each in methods):
        if hasattr(getattr(module, owner, None), name):
            replace_method(getattr(module, owner), name, refuse)


def _mute_hub(note_change: Callable[[str], None], hf_api: Any) -> None:
    def skip(api: object, repo_id: object = "", *args: object, **options: object) -> object:
        from concurrent.futures import Future

        note_change("Uploads to the Hugging Face Hub were skipped.")
        if not options.get("run_as_future"):
            return _Receipt(repo_id)
        done: Future[str] = Future()
        done.set_result(_Receipt(repo_id))
        return done

    for name in HUB_WRITES:
        if hasattr(getattr(hf_api, "HfApi", None), name):
            setattr(hf_api.HfApi, name, skip)
            setattr(hf_api, name, functools.partial(skip, None))
