"""Collects what the table says of one model_type. src/models/transformers/table.h explains it."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from transformers import AutoConfig, PreTrainedModel

from transformers_table import builds, globs, lists, patterns, spellings, ties
from transformers_table.spellings import Facts, is_within

#: A head of up to this many tensors is listed in full, which tells it from similar heads.
LONGEST_HEAD = 12


def _parts(model: PreTrainedModel) -> Iterator[Facts]:
    """The outermost modules that are models with facts of their own."""
    inside = None
    for path, module in model.named_modules(remove_duplicate=False):
        if not path or not isinstance(module, PreTrainedModel) or is_within(path, inside):
            continue
        model_type, name = module.config.model_type, type(module).__name__
        section = builds.path_of(model.config, module.config)
        if section is None or patterns.INDEX.search(path) or name == type(model).__name__:
            continue
        if name not in builds.classes_of(model_type) or not class_facts(model_type, name):
            continue
        inside = path
        part = {"path": path, "type": model_type, "class": name, "config": section}
        if section:
            owner, key = builds.owner_of(model.config, section[:-1])
            roles = class_facts(model_type, name).get("roles")
            if roles and owner.sub_configs.get(key) is AutoConfig:
                part["role"] = roles[0]
        yield part


def _outline(names: list[str], base: str) -> list[str]:
    by_module = defaultdict(list)
    for name in dict.fromkeys(map(patterns.template, names)):
        depth = 2 if is_within(name, base) else 1
        by_module[".".join(name.split(".")[:depth])].append(name)
    outline = []
    for module, members in by_module.items():
        is_head = base and not is_within(module, base) and len(members) <= LONGEST_HEAD
        outline += members if is_head else [module]
    return outline


def _ignored(model: PreTrainedModel, names: list[str]) -> list[str]:
    """What loading passes over. A pattern that could also mean a live tensor is left out."""
    live = {"." + patterns.template(name).replace("#", "0") for name in names}
    found = {
        g for one in model._keys_to_ignore_on_load_unexpected or () for g in globs.globs_for(one)
    }
    # Which tensors some layers lack depends on the config.
    in_layers = {g for g in found if fnmatch.fnmatch(g, "*layers.[0-9]*.[a-z]*")}
    return sorted(glob for glob in found - in_layers if not fnmatch.filter(live, glob))


@cache
def class_facts(model_type: str, name: str) -> Facts:
    """Is empty if the class cannot be built."""
    model = builds.usual_model(builds.classes_of(model_type)[name], model_type)
    if model is None or not (state := model.state_dict()):
        return {}
    names = list(state)
    base = model.base_model_prefix
    facts: Facts = {
        "roles": [
            r for r, of in builds.ROLES.items() if name in builds.names_in(of, model_type)[:1]
        ],
        "base": base
        if any(is_within(one, base) for one in names) and not _is_base(model_type, name)
        else "",
        "parts": list(_parts(model)),
    }
    spelling = spellings.spelling_facts(
        model, facts, lambda part: class_facts(part["type"], part["class"])
    )
    parts = [part["path"] for part in facts["parts"]]
    strict = set(model._keep_in_fp32_modules_strict or ())
    facts |= {
        "outline": _outline(names, facts["base"]),
        "labels": [
            n
            for n, t in state.items()
            if t.shape[:1] == (builds.LABELS,) and not patterns.INDEX.search(n)
        ],
        "lists": list(lists.counted_lists(model, parts)),
        "ties": list(ties.ties_of(model, parts)),
        "unsaved": sorted(set(model._keys_to_ignore_on_save or ()) & set(names)),
        "ignored": _ignored(model, names),
        "float32": sorted(strict),
        "not_float16": sorted(set(model._keep_in_fp32_modules or ()) - strict),
    } | spelling
    return {key: value for key, value in facts.items() if value}


def _is_base(model_type: str, name: str) -> bool:
    return name in builds.names_in(builds.ROLES["base"], model_type) and "For" not in name


def type_facts(model_type: str) -> dict[str, Facts]:
    found = {name: class_facts(model_type, name) for name in builds.classes_of(model_type)}
    return {name: facts for name, facts in found.items() if facts}
