"""What arrays, tables and tensors consist of, whatever their layout in memory. It imports none of the libraries."""

from __future__ import annotations

import sys
from typing import Any

import xxhash

_BLOCK = 4 * 2**20
UNUSUAL_LEVELS = "all_levels"


def numpy_content(value: Any) -> dict[str, object] | None:
    """The named parts of an array, a scalar or a dtype; None for anything else."""
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.dtype):
        return {"dtype": [(name, value[name]) for name in value.names] if value.names else str(value)}
    if isinstance(value, numpy.generic):
        plain = value.dtype.char in "?bBhHiIlLqQefd"
        return {"scalar": value.item(), "dtype": value.dtype.str} if plain else {"scalar": numpy.asarray(value)}
    if not isinstance(value, numpy.ndarray):
        return None
    if type(value) not in (numpy.ndarray, numpy.memmap):
        if "numpy.ma" in sys.modules and type(value) is numpy.ma.MaskedArray:
            return {"data": value.data, "mask": numpy.ma.getmaskarray(value), "fill_value": value.fill_value}
        if type(value).__reduce__ is numpy.ndarray.__reduce__ or hasattr(value, "__dict__"):
            attributes = dict(sorted(getattr(value, "__dict__", {}).items()))
            return {"__class__": type(value), "data": numpy.asarray(value), "__dict__": attributes}
        return None
    dtype = value.dtype
    flat: object
    if dtype.names:  # field by field, because the padding between them is arbitrary
        flat = {name: value[name] for name in dtype.names}
    elif dtype.hasobject or dtype.kind == "T":
        flat = value.ravel().tolist()
    elif dtype.char in "gG":  # long doubles are padded too
        flat = [str(number) for number in value.flat]
    else:
        digest = xxhash.xxh3_128()
        if value.nbytes:
            _feed(digest, numpy.asarray(value))
        flat = digest.hexdigest()
    return {"dtype": "fields" if dtype.names else str(dtype), "shape": value.shape, "flat": flat}


def _feed(digest: xxhash.xxh3_128, array: Any) -> None:
    """Pass the elements in C order, copying no more than a block at a time."""
    if array.flags.c_contiguous:
        digest.update(array.reshape(-1).view("u1"))
    elif array.nbytes <= _BLOCK:
        _feed(digest, array.copy(order="C"))
    elif len(array) == 1:
        _feed(digest, array[0, ...])
    else:
        rows = max(1, _BLOCK * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            _feed(digest, array[start : start + rows])


def pandas_content(value: Any) -> dict[str, object] | None:
    """The named parts of a frame, a series, an index or an array; None for anything else."""
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.DataFrame | pandas.Series):
        parts = {"index": value.index, "attrs": value.attrs}
        if type(value) not in (pandas.DataFrame, pandas.Series):
            parts |= {"__class__": type(value)} | {name: getattr(value, name, None) for name in value._metadata}
        if isinstance(value, pandas.Series):
            return parts | {"name": value.name, "values": _values(value)}
        return parts | {"columns": value.columns, "values": [_values(column) for _, column in value.items()]}
    if isinstance(value, pandas.MultiIndex):
        return _multi_index_content(value)
    if isinstance(value, pandas.Index) and value.dtype == "int64":  # a RangeIndex is spelled out a block at a time
        digest, rows = xxhash.xxh3_128(), _BLOCK // 8
        for start in range(0, len(value), rows):
            _feed(digest, value[start : start + rows].to_numpy())
        return {"name": value.name, "integers": digest.hexdigest()}
    if isinstance(value, pandas.Index):
        return {"name": value.name, "freq": getattr(value, "freqstr", None), "values": _values(value)}
    if isinstance(value, pandas.Categorical):
        return {"categories": value.categories, "codes": value.codes, "ordered": value.ordered}
    if not isinstance(value, pandas.api.extensions.ExtensionArray):
        return None
    dtype = str(value.dtype)
    if isinstance(value, pandas.arrays.DatetimeArray | pandas.arrays.TimedeltaArray | pandas.arrays.PeriodArray):
        return {"dtype": dtype, "values": value.asi8}
    if isinstance(value, pandas.arrays.IntegerArray | pandas.arrays.FloatingArray | pandas.arrays.BooleanArray):
        return {"dtype": dtype, "missing": value.isna(), "values": value.to_numpy(value.dtype.numpy_dtype, na_value=0)}
    if isinstance(value.dtype, pandas.StringDtype):
        return {"dtype": dtype, "values": value.to_numpy(object, na_value=None)}
    return {"dtype": dtype, "values": list(value)}


def _multi_index_content(index: Any) -> dict[str, object]:
    content: dict[str, object] = {"levels": [index.get_level_values(level) for level in range(index.nlevels)]}
    # Code can see unused labels and their order. Usually each level holds just the labels in use, sorted.
    unique = sys.modules["pandas"].unique
    for level, codes in zip(index.levels, index.codes, strict=True):
        if len(unique(codes[codes >= 0])) != len(level) or not level.is_monotonic_increasing:
            content[UNUSUAL_LEVELS] = list(index.levels)
    return content


def _values(column: Any) -> object:
    return column.to_numpy() if isinstance(column.dtype, sys.modules["numpy"].dtype) else column.array


def torch_content(value: Any) -> dict[str, object] | None:
    """The named parts of a dense tensor, whose pickle holds a memory address; None for anything else."""
    torch = sys.modules["torch"]
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
        return None
    if value.is_quantized or value.is_meta or value.is_nested:
        return None
    flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    parts = {"__class__": type(value), "dtype": str(value.dtype), "shape": tuple(value.shape)}
    return parts | {"requires_grad": value.requires_grad, "data": flat.view(torch.uint8).numpy()}


CONTENT = {"numpy": numpy_content, "pandas": pandas_content, "torch": torch_content}
