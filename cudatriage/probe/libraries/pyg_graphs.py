"""The adapter for PyTorch Geometric."""

from __future__ import annotations

from typing import Any

from ..checks.requirement import Requirement
from ..context.job_objects import is_a
from ..protocol.scan_results import FieldCheck
from .adapter import Adapter, SampleCheck

_EDGES = FieldCheck(('batch["edge_index"]',), "a graph", None, "its own nodes")


class Geometric(Adapter):
    def sample_check(self, sample: Any) -> SampleCheck | None:
        """A graph's edges must join its own nodes. In a batch, a bad one joins the next graph."""
        if not is_a(sample, "BaseData") or is_a(sample, "HeteroData") or "edge_index" not in sample:
            return None
        # A subclass with its own increments joins two sets of nodes.
        if type(sample).__inc__.__module__.partition(".")[0] != "torch_geometric":
            return None
        edges, nodes = sample.edge_index, sample.num_nodes
        return SampleCheck(Requirement.index("edge_index", edges, nodes, "gather-scatter"), _EDGES)
