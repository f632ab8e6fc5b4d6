"""Turns keywords into a request. The native table of options says which keywords there are."""

import inspect
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from reshard import _core
from reshard._core import OptionType, Verb

StrPath = str | os.PathLike[str]
Progress = Callable[[int, int], object]
Function = TypeVar("Function", bound=Callable[..., object])


def takes_options(verb: Verb) -> Callable[[Function], Function]:
    """Lists the verb's keywords in a function's signature, in the place of its `**options`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for name, _, _, default in _core.options_of(verb)
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords])
        return function

    return decorate


def request(
    verb: Verb,
    paths: Iterable[StrPath],
    options: Mapping[str, object],
    progress: Progress | None = None,
) -> _core.Request:
    types = {name: option_type for name, option_type, _, _ in _core.options_of(verb)}
    texts = []
    for name, value in options.items():
        if name not in types:
            raise TypeError(f"{verb.name.lower()}() got an unexpected keyword argument {name!r}")
        if value is not None:
            texts += [(name, os.fsencode(text)) for text in _texts_of(value, types[name])]
    return _core.Request(verb, list(paths), texts, progress)


def _texts_of(value: Any, option_type: OptionType) -> list[str]:
    """What the command line would give for this value, once for each time that it has the flag."""
    match option_type:
        case OptionType.FLAG:
            return ["true" if value else "false"]
        case OptionType.COUNT:
            return [str(operator.index(value))]
        case OptionType.COUNTS:
            counts = [str(operator.index(count)) for count in value]
            return [",".join(counts)] if counts else []
        case OptionType.NUMBER:
            return [str(float(value))]
        case OptionType.NUMBERS:
            return [",".join(str(float(number)) for number in value)]
        case OptionType.PATH:
            return [os.fspath(value)]
        case OptionType.TEXTS:
            several = [value] if isinstance(value, str | os.PathLike) else value
            return [os.fspath(one) for one in several]
        case OptionType.DTYPE:
            return [_dtype_name(value)]
        case OptionType.DTYPES:
            return [f"{glob}={_dtype_name(dtype)}" for glob, dtype in value.items()]
        case OptionType.RENAMINGS:
            return [f"{old}={new}" for old, new in value.items()]
    return [str(value)]


def _dtype_name(dtype: object) -> str:
    # NumPy's scalar types print as classes.
    return str(getattr(dtype, "__name__", dtype))
