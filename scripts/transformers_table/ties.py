"""Finds the weights that a model has under several names, and saves under only one."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from transformers_table import builds, patterns

FLAG = "tie_word_embeddings"


def _is_tied(config_class: Any, **settings: Any) -> bool:
    try:
        return bool(getattr(config_class(**settings), FLAG, False))
    except Exception:  # A config without defaults does not overrule its user.
        return False


def _switch(config: Any) -> Iterator[str]:
    """Words for what a config does with its flag."""
    if getattr(config, FLAG, False):
        yield "default"
    if _is_tied(type(config), **{FLAG: False}):
        yield "always"
    elif hasattr(config, "text_config"):
        text = {"model_type": config.text_config.model_type}
        if _is_tied(type(config), **{FLAG: False}, text_config=text | {FLAG: True}):
            yield "inherited"


def _follows_other_settings(pairs: list[tuple[str, ...]]) -> bool:
    """Whether only some scattered layers share these weights, which a setting must have chosen."""
    layers = defaultdict(set)
    for target, _ in pairs:
        if numbers := patterns.INDEX.findall(target):
            layers[patterns.template(target)].add(int(numbers[0]))
    return any(max(found) - min(found) >= len(found) for found in layers.values())


def ties_of(model: PreTrainedModel, parts: list[str]) -> Iterator[dict[str, Any]]:
    """The ties of each config section. A pair has the second name, and then the saved one."""
    state = model.state_dict()
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if not isinstance(module, PreTrainedModel) or prefix.startswith(
            tuple(p + "." for p in parts)
        ):
            continue
        if not module._tied_weights_keys:
            continue
        config = module.config
        module.config = builds.edited(config, {FLAG: True})
        try:
            tied = module.get_expanded_tied_weights_keys()
        except ValueError:  # The class lists a weight that it has only with another config.
            continue
        finally:
            module.config = config
        found = [(prefix + target, prefix + source) for target, source in sorted(tied.items())]
        pairs = list(patterns.patterns_for(pair for pair in found if pair[0] in state))
        if not pairs:
            continue
        section = builds.path_of(model.config, config)
        switch = list(_switch(config))
        if FLAG in inspect.getsource(type(module).forward):
            switch.append("computes")
        if section is None and type(config) is not type(model.config):
            continue
        if _follows_other_settings(pairs):
            yield {
                "config": section or "",
                "switch": switch,
                "unknown": patterns.template(pairs[0][0]),
            }
        else:
            yield {"config": section or "", "switch": switch, "pairs": pairs}
