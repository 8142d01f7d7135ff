"""Makes Triton's interpreter quicker and steadier. The test of `check` runs it as it comes."""

import contextlib
import sys
from dataclasses import replace
from unittest import mock

import numpy
import triton
from triton.runtime import interpreter


def _describe_each_type_once():
    """Every value builds its type and shape anew, which takes longer than its arithmetic."""
    language, blocks, tensors, dtypes = triton.language, {}, {}, {}
    new_block, new_tensor = language.block_type.__init__, language.tensor.__init__
    numpy_dtype = interpreter._get_np_dtype

    def block(self, element, shape):
        if (key := (element.name, *map(int, shape))) not in blocks:
            new_block(self, element, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key])

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    language.block_type.__init__, language.tensor.__init__ = block, tensor
    interpreter._get_np_dtype = dtype


def skip_idle_work():
    if triton.knobs.runtime.interpret:  # the compiler shares those classes
        _describe_each_type_once()

    # Outside debug mode it checks each integer operation for overflow, and drops the answer.
    options = interpreter.interpreter_builder.options
    interpreter.interpreter_builder.options = replace(options, sanitize_overflow=options.debug)

    # Each call of a helper searches `triton.language` again for builtins to swap.
    swap, launch, swapped = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def swap_once(function):
        if function.__module__ not in swapped:
            swapped.add(function.__module__)
            return swap(function)

    def launch_afresh(*arguments, **named):
        swapped.clear()
        return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = swap_once, launch_afresh


def round_all_rows_alike():
    """As a GPU does. On some CPUs, NumPy's fp32 product rounds a row by its place in the matrix."""
    dot = interpreter.InterpreterBuilder.create_dot

    def in_float64(self, a, b, total, *options):
        wide = interpreter.TensorHandle(total.data.astype("float64"), triton.language.float64)
        found = dot(self, a, b, wide, *options).data
        return interpreter.TensorHandle(found.astype(total.data.dtype), total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = in_float64


@contextlib.contextmanager
def watched_memory():
    """Fails, before it happens, at a load or store outside the storage of a launch's tensors."""
    builder, launch = interpreter.InterpreterBuilder, interpreter.GridExecutor.__call__
    load, store, spans = builder.create_masked_load, builder.create_masked_store, []

    def noting(self, *arguments, **named):
        given = [x.untyped_storage() for x in arguments if hasattr(x, "untyped_storage")]
        spans[:] = [(storage.data_ptr(), storage.nbytes()) for storage in given]
        return launch(self, *arguments, **named)

    def check(pointers, mask):
        addresses = pointers.data[numpy.broadcast_to(mask.data, pointers.data.shape) != 0]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high < start + size for start, size in spans), "outside"

    def checked_load(self, pointers, mask, *others):
        check(pointers, mask)
        return load(self, pointers, mask, *others)

    def checked_store(self, pointers, value, mask, *others):
        check(pointers, mask)
        return store(self, pointers, value, mask, *others)

    checked = {"create_masked_load": checked_load, "create_masked_store": checked_store}
    with (
        mock.patch.object(interpreter.GridExecutor, "__call__", noting),
        mock.patch.multiple(builder, **checked),
    ):
        yield


def typed_splat():
    """Arguments for `setattr`. Triton 3.9 broadcasts a scalar comparison as an integer."""
    splat = interpreter.InterpreterBuilder.create_splat

    def typed(self, result_type, scalar):
        if scalar.data.dtype == bool:
            scalar.dtype = triton.language.int1
        return splat(self, result_type, scalar)

    return interpreter.InterpreterBuilder, "create_splat", typed


def run_vllms_kernels():
    """Mends what keeps them from running, in the modules that are loaded by now."""
    setattr(*typed_splat())

    # The interpreter cannot swap an alias of a builtin for its own, and counts loops in plain ints.
    index = type("Index", (int,), {"to": lambda self, _: self})
    for module in [module for name, module in sys.modules.items() if ".ops." in name]:
        if "chunk" in module.__name__:
            module.range = lambda *limits: map(index, range(*limits))
        for name in vars(module).keys() & {"exp", "exp2", "log", "log2"}:
            setattr(module, name, lambda x, name=name: getattr(triton.language, name)(x))

    # A function that gives the grid expects torch's tensors.
    run = interpreter.InterpretedFunction.run

    def with_grid(self, *arguments, grid, **named):
        given = dict(zip(self.arg_names, arguments, strict=False)) | named
        return run(self, *arguments, grid=grid(given) if callable(grid) else grid, **named)

    interpreter.InterpretedFunction.run = with_grid
