"""Any classifier as a `torch.export` program, which needs PyTorch alone."""

import warnings
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from vpntk_dist.classifier.model import Classifier
from vpntk_dist.common.errors import UserError

PROGRAM = "classifier.pt2"


def save_program(classifier: Classifier, folder: Path) -> None:
    torch.export.save(_traced(_Standalone(classifier).eval(), classifier.shape.size), folder / PROGRAM)


class _Standalone(nn.Module):
    """A classifier whose extractor is part of its weights."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        self.extractor = classifier.extractor if classifier.shape.extractor else None
        for tensor in chain(self.parameters(), self.buffers()):  # The archive expects whole tensors in the usual order.
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(images)


def _traced(module: nn.Module, size: int) -> torch.export.ExportedProgram:
    example = torch.zeros(2, 3, size, size)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"PyTorch cannot export this classifier ({cause}). Use vpntk predict.") from None
    _free_of_device(program.graph)
    program.graph_module.recompile()
    program.example_inputs = None  # They would be stored as a pickle.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It names this machine's files.
    return program


def _free_of_device(graph: fx.Graph) -> None:
    """Tracing writes the CPU into the graph. Drop its assertions, and move what is made there to the images' device."""
    aten = torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    images = graph.find_nodes(op="placeholder")[-1]
    for node in list(graph.nodes):
        if not any(isinstance(value, torch.device) for value in (*node.args, *node.kwargs.values())):
            continue
        made = node.meta["val"]
        with graph.inserting_before(node.next):
            like = graph.call_function(aten.new_empty.default, (images, [0]), {"dtype": made.dtype})
            moved = graph.call_function(aten.type_as.default, (node, like))
        like.meta = node.meta | {"val": made.new_empty(0)}
        moved.meta = dict(node.meta)
        for user in set(node.users) - {moved}:
            user.replace_input_with(node, moved)
