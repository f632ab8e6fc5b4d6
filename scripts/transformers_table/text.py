"""The table as C++ text: one row for each model_type, with its facts as JSON."""

import json
import logging
import warnings
from typing import Any

import torch
import transformers

from transformers_table import facts

HEADER = f"""\
// Facts about the models of transformers {transformers.__version__}, which table.h explains.
// `make transformers-table` writes this file. Do not edit it.
"""
WIDTH = 120


def _laid_out(value: Any, indent: str, lead: str = "") -> str:
    """JSON in which a list or a dict has one line if it fits, and else one for each item."""
    flat = json.dumps(value, separators=(",", ":"))
    items = value.values() if isinstance(value, dict) else value
    is_nested = isinstance(value, dict | list | tuple) and not all(
        isinstance(i, str) for i in items
    )
    if (
        len(indent + lead + flat) <= WIDTH
        or not is_nested
        or (not isinstance(value, dict) and isinstance(value[0], str))
    ):
        return indent + lead + flat
    if isinstance(value, dict):
        lines = [_laid_out(item, indent + " ", f'"{key}":') for key, item in value.items()]
    else:
        lines = [_laid_out(item, indent + " ") for item in value]
    return f"{indent}{lead}{flat[0]}\n" + ",\n".join(lines) + flat[-1]


def row_for(model_type: str) -> str:
    """A type none of whose classes can be built gets only a comment."""
    transformers.logging.set_verbosity(logging.CRITICAL)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        classes = facts.type_facts(model_type)
    if not classes:
        return f'// "{model_type}" has no model that can be built alone.\n'
    return f'{{"{model_type}", R"({_laid_out(classes, "")})"}},\n'
