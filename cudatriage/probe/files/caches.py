"""The files that are nobody's work, told by their own layout and never by the folder above.

`HF_HOME` may be a whole workspace, and a job may keep its features in `.cache`, so neither says
anything about a file. A blob in `models--bert/blobs/` does.
"""

from __future__ import annotations

import os
import re
import sys
from typing import Any

_REGENERATED = re.compile(
    r"""
    ^/(?:dev(?!/shm/)|proc|sys)/ | ^//\./
    | ^/dev/shm/(?:torch_\d|sem\.|nccl-|psm_|pym-|cuda\.|__KMP_)  # memory that processes share
    | /__pycache__(?:/[^/]+\.pyc(?:\.\d+)?)?$
    | /(?:torchinductor_[^/]*|torch_extensions|\.triton|\.nv)(?:/|$)  # compiled kernels
    | /lock\.mdb$ | \.(?:db|sqlite3?)-shm$  # how the users of a database find each other
    """,
    re.VERBOSE,
)
_DOWNLOADED = re.compile(
    r"""
    /(?:models|datasets|spaces)--[^/]+/(?:blobs|refs|snapshots|\.no_exist)(?:/|$)
    | /\.locks/ | /xet/(?:logs|https?_[^/]+)/ | /modules/(?:transformers|datasets)_modules/
    | /cache-[0-9a-f]{16}[^/]*\.arrow$  # named for all that went into it
    | /nltk_data/ | /\.cache/(?:pip|uv|matplotlib|fontconfig)/
    """,
    re.VERBOSE,
)
_DOWNLOADERS = frozenset(
    ("huggingface_hub.file_download", "datasets.builder", "torch.hub", "torchvision.datasets.utils")
)


def is_regenerated(path: str) -> bool:
    """Whether it is a device, or a file that its owner makes again unasked."""
    return bool(_REGENERATED.search(path.replace(os.sep, "/")))


def is_download(path: str) -> bool:
    return bool(_DOWNLOADED.search(path.replace(os.sep, "/")))


def is_downloading() -> bool:
    """Whether this thread is inside a library's downloader, which may write to any folder."""
    frame: Any = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module in _DOWNLOADERS:
            return True
        if module == "__main__":  # the job's own code, even if a downloader called it
            return False
        frame = frame.f_back
    return False
