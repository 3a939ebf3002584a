"""Tells from autograd's graph which activation a prediction has been through since its last layer.

Both of these give values outside 0 to 1, but only the first is mended by a loss that takes logits:

    layer(x)
    dropout(sigmoid(layer(x)))
"""

from __future__ import annotations

import re

from torch import Tensor

MOST_NODES = 60
_ACTIVATION = re.compile(
    r"(LogSigmoid|LogSoftmax|Sigmoid|Softmax|Softplus|Tanh|Hardtanh|LeakyRelu|Relu|Elu|Gelu|Silu)"
    r"Backward\d*"
)
_LAYER = re.compile(r"(?:Addmm|Mm|Bmm|Mv|Linear|Convolution|Embedding|\w+Norm)Backward\d*")


def last_activation(tensor: Tensor) -> str | None:
    """Such as "Sigmoid". None unless every way back to a layer or a weight passes through it."""
    nodes, found = [tensor.grad_fn], set()
    for node in filter(None, nodes):
        if activation := _ACTIVATION.fullmatch(node.name()):
            found.add(activation[1])
        elif _LAYER.fullmatch(node.name()) or not node.next_functions or len(nodes) > MOST_NODES:
            return None
        else:
            nodes += (each for each, _ in node.next_functions if each not in nodes)
    return found.pop() if len(found) == 1 else None
