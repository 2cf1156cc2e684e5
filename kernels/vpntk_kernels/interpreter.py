"""Triton's interpreter, switched on for one launch and off again.

Triton picks its interpreter from an environment variable when it is imported, which is too early for a caller who has
already imported it. This module leaves that variable alone. It also mends what the interpreter gets wrong: conversions
to and products of bf16, and, in Triton 3.6, loop bounds that are known only at run time.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

# The interpreter works by patching `triton.language`, which all threads share.
_LOCK = threading.Lock()
_BUILDER = interpreter.InterpreterBuilder
_cast = _BUILDER.cast_impl
_dot = _BUILDER.create_dot
_patch_tensor = interpreter._patch_lang_tensor
# Each integer operation is otherwise repeated in int64, for an assertion that only Triton's debug mode evaluates.
_OPTIONS = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)


def interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    # Masked-off lanes and dropped rows overflow freely, as they do on a GPU.
    with _LOCK, np.errstate(all="ignore"), ExitStack() as stack:
        scope = interpreter._LangPatchScope()
        stack.callback(scope.restore)
        scope.set_attr(JITFunction, "__call__", _call)
        scope.set_attr(interpreter.interpreter_builder, "options", _OPTIONS)
        scope.set_attr(_BUILDER, "cast_impl", _mended_cast)
        scope.set_attr(_BUILDER, "create_dot", _mended_dot)
        scope.set_attr(interpreter, "_patch_lang_tensor", _mended_patch_tensor)
        # Triton's own library (tl.sum, tl.zeros, ...) reaches the language through another module than kernels do.
        stack.callback(interpreter._patch_lang(tl.zeros.fn).restore)
        _interpreted(kernel.fn)[grid](*args, **constants)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _widened(handle: Any) -> Any:
    """The interpreter holds bf16 as uint16: these are the upper halves of the fp32 values."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _mended_cast(builder: Any, source: Any, target: Any) -> Any:
    if target.scalar != tl.bfloat16:
        return _cast(builder, _widened(source), target)
    values = _widened(source).data.astype(np.float32)
    bits = values.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return interpreter.TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def _mended_dot(builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    return _dot(builder, _widened(a), _widened(b), *rest)


def _mended_patch_tensor(tensor: Any, scope: Any) -> None:
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))
