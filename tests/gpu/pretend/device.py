"""A second device type, whose tensors keep their values on the CPU and follow CUDA's rules about mixing with it."""

import math
from collections import Counter

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "pretend"
#: These accept indices from the CPU.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
#: Ops in which the host reads the device, and so waits for it.
READING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.bincount, aten._unique2, aten.masked_select)
#: How often each op has run on the device, and how often `transfer`, anything that a CUDA graph cannot record.
counts = Counter()
#: By op or kernel, what a GPU would do: its launches, and the bytes of its operands and results, each counted once.
launched, moved = Counter(), Counter()
#: These launch nothing.
IDLE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_", "resize_"}
#: These take only a shape from their first operand, or overwrite it.
UNREAD = {"copy_", "fill_", "zero_", "normal_", "uniform_", "zeros_like", "ones_like", "full_like", "new_zeros"}
_libraries, _generators = [], {}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        self = cls._make_wrapper_subclass(cls, host.shape, device=torch.device(NAME, 0), **layout)
        self.host = host
        return self

    def __init__(self, host):
        pass

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), copy)

    # With these two, `Module.to` swaps a parameter's contents, as it does on a real device.
    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return OnDevice(tensors["host"])

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


def on_host(value):
    if isinstance(value, torch.device) and value.type == NAME:
        return torch.device("cpu")
    return value.host if isinstance(value, OnDevice) else value


def _run(op, args, kwargs):
    _check(op, args, kwargs)
    result = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
    name = op.overloadpacket.__name__
    if not (op.is_view or name in IDLE or torch.Tag.inplace_view in op.tags):
        note_launch(name, [args[name in UNREAD :], {k: v for k, v in kwargs.items() if k != "out"}, result])
    if op is aten.copy_.default:
        return args[0]
    if (kwargs.get("device") or torch.device(NAME)).type != NAME:
        return result
    result = tree_map(lambda value: OnDevice(value) if isinstance(value, torch.Tensor) else value, result)
    if not any(isinstance(value, OnDevice) for value in tree_leaves((args, kwargs))):
        return result
    return return_and_correct_aliasing(op, args, kwargs, result)


def note_launch(name, operands):
    launched[name] += 1
    for tensor in tree_leaves(operands):
        if isinstance(tensor, torch.Tensor):
            sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
            moved[name] += math.prod(sides) * tensor.element_size()


def _check(op, args, kwargs):
    kind, leaves = op.overloadpacket, tree_leaves((args, kwargs))
    strays = [t for t in leaves if isinstance(t, torch.Tensor) and not isinstance(t, OnDevice) and t.ndim]
    written = args[0] if op._schema.is_mutable and isinstance(args[0], torch.Tensor) else None
    if kind in INDEXING:
        allowed = isinstance(args[0], OnDevice) and all(any(t is index for index in args[1]) for t in strays)
    else:
        allowed = kind in (aten.copy_, aten._to_copy) or op._schema.name.endswith("_like") or "::new_" in op.name()
    misplaced = strays or (written is not None and not isinstance(written, OnDevice))
    if misplaced and not allowed:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got some on the CPU")
    if any(isinstance(value, torch._C.Generator) and value._cdata not in _generators for value in leaves):
        raise RuntimeError(f"Expected a generator on the device, but {op} got one on the CPU")
    masked = kind in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
    leaving = (kwargs.get("device") or torch.device(NAME)).type != NAME
    counts[kind.__name__] += 1
    counts["transfer"] += bool(misplaced or masked or leaving or kind in READING)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = torch._C.Generator()
        if torch.device(device).type == NAME:
            _generators[generator._cdata] = generator
        return generator


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        counts["transfer"] += 1


def install():
    _setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    torch.Generator = _Generator
    makers, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([makers, everything])
    for schema in torch._C._jit_get_all_schemas():
        kinds = {argument.name: str(argument.type) for argument in schema.arguments}
        space, _, name = schema.name.partition("::")
        is_factory = {"device", "layout"} <= set(kinds) and not any("Tensor" in kind for kind in kinds.values())
        if space == "aten" and (is_factory or name == "_to_copy"):
            op = getattr(getattr(aten, name), schema.overload_name or "default")
            if torch._C._dispatch_has_kernel(op.name()):
                makers.impl(op, lambda *args, op=op, **kwargs: _run(op, args, kwargs), "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return torch.device(NAME, 0)
