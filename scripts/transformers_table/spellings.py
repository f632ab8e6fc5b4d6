"""Finds the rules that lead from a class's live names to the names in its files.

The parts of a model, such as its vision tower, have rules of their own. Those are applied first,
and the class gets rules only for what then remains to be done.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from transformers_table import builds, patterns, saves
from transformers_table.saves import EACH, Saved

Facts = dict[str, Any]
#: Gives the facts about the class of a part.
Lookup = Callable[[Facts], Facts]


def is_within(name: str, path: str | None) -> bool:
    return bool(path) and f"{name}.".startswith(f"{path}.")


def _after_parts(facts: Facts, live: tuple[str, ...], lookup: Lookup) -> Saved:
    for part in facts.get("parts", ()):
        if is_within(live[0], part["path"]):
            prefix = part["path"] + "."
            inner = _after_class(lookup(part), tuple(n.removeprefix(prefix) for n in live), lookup)
            return Saved(live, tuple(prefix + name for name in inner.files), inner.steps)
    return Saved(live, live)


def _after_class(facts: Facts, live: tuple[str, ...], lookup: Lookup) -> Saved:
    row = _after_parts(facts, live, lookup)
    for fusion in [] if row.steps else facts.get("fusions", ()):
        for pattern in fusion["live"]:
            if (numbers := patterns.numbers_in(pattern, row.files[0])) is not None:
                files = (patterns.filled(name, [*numbers, EACH]) for name in fusion["files"])
                return Saved(live, tuple(files), tuple(fusion["steps"]))
    renames = facts.get("renames", ())
    return Saved(live, tuple(patterns.to_file(renames, name) for name in row.files), row.steps)


def _is_own(model: PreTrainedModel, facts: Facts, transform: Any) -> bool:
    """Whether a transform is the class's own, and not that of a part."""
    if transform.scope_prefix is None:
        return True
    paths = transform.scope_prefix, f"{model.base_model_prefix}.{transform.scope_prefix}"
    return not any(is_within(path, part["path"]) for path in paths for part in facts["parts"])


def _has_base_part(facts: Facts) -> bool:
    return any(part["path"] == facts["base"] for part in facts["parts"])


def _saved_rows(model: PreTrainedModel, facts: Facts, used: set[int]) -> list[Saved]:
    """What is saved of the model, and of as many variants as it takes to see each transform."""
    transforms = saves.usual_transforms(model)
    rows = {row.live: row for row in saves.saved(model, transforms, used)}
    loader = saves.Loader(model)
    for live, row in rows.items():
        # A few models cannot load what they save. They do load their live names.
        if not row.steps and not loader.loads(row) and loader.loads(Saved(live, live)):
            rows[live] = Saved(live, live)

    wanted = {i for i, one in enumerate(transforms) if _is_own(model, facts, one)}
    seen = {patterns.template(name) for live in rows for name in live}
    for variant in builds.variants_of(model) if wanted - used and not _has_base_part(facts) else ():
        names = {patterns.template(name) for name in variant.state_dict()}
        if names - seen and len(saves.usual_transforms(variant)) == len(transforms):
            found = saves.saved(variant, saves.usual_transforms(variant), used)
            rows |= {row.live: row for row in found if patterns.template(row.live[0]) not in seen}
            seen |= names
        if wanted <= used:
            break
    return list(rows.values())


def _fusions(rows: list[Saved]) -> Iterator[Facts]:
    by_names = {row.live + row.files: row for row in rows}
    for names, example in patterns.patterns_for(by_names).items():
        row = by_names[tuple(example)]
        yield {
            "live": names[: len(row.live)],
            "files": [name.replace(EACH, "#") for name in names[len(row.live) :]],
            "steps": row.steps,
        }


def _own_rules(rows: list[Saved], facts: Facts, lookup: Lookup) -> Facts:
    pairs: list[patterns.Pair] = []
    fused = []
    for row in rows:
        before = _after_parts(facts, row.live, lookup)
        if row.steps and not before.steps:
            fused.append(Saved(before.files, row.files, row.steps))
        elif [step[0] for step in before.steps] == [step[0] for step in row.steps]:
            pairs += zip(before.files, row.files, strict=True)
        else:
            # This class does not save the part as the part saves itself.
            facts["parts"] = [p for p in facts["parts"] if not is_within(row.live[0], p["path"])]
            return _own_rules(rows, facts, lookup)
    in_fusions = {name for row in fused for name in row.files}
    renames = patterns.rules_for(
        pairs, also_live=(name for row in rows for name in row.live if name not in in_fusions)
    )
    return {"fusions": list(_fusions(fused)), "renames": renames}


def _aliases(model: PreTrainedModel, facts: Facts, rows: list[Saved]) -> Iterator[patterns.Pair]:
    """Other names that from_pretrained takes for those that save_pretrained writes."""
    usual = {row.live: row for row in rows}
    loader = saves.Loader(model)
    used: set[int] = set()
    list(saves.saved(model, saves.usual_transforms(model), used))
    position = -1
    for index, transform in enumerate(saves.transforms_of(model)):
        is_prefix = isinstance(transform, loading.PrefixChange)
        position += not is_prefix
        if not _is_own(model, facts, transform) or (not is_prefix and position in used):
            continue
        transforms = saves.usual_transforms(model)
        if is_prefix:
            transforms.insert(position + 1, saves.transforms_of(model)[index])
        elif isinstance(transform, loading.WeightRenaming):
            # Another transform gives the same live name, and would be undone in its place.
            target = transform.target_patterns
            transforms = [
                t for i, t in enumerate(transforms) if i == position or t.target_patterns != target
            ]
            if len(transforms) == len(saves.usual_transforms(model)):
                continue
        else:
            continue
        pairs = [
            pair
            for row in saves.saved(model, transforms, set())
            if row.live in usual and row.steps == usual[row.live].steps
            for pair in zip(
                usual[row.live].files,
                (row if loader.loads(row) else usual[row.live]).files,
                strict=True,
            )
        ]
        yield from patterns.rules_for(pairs)


def _old_endings(model: PreTrainedModel, names: list[str]) -> Iterator[patterns.Pair]:
    """How the last components of some names were spelled long ago, such as "gamma"."""
    for transform in get_checkpoint_conversion_mapping("legacy"):
        live, old = (
            transform.target_patterns[0].lstrip("."),
            transform.source_patterns[0].lstrip("."),
        )
        if re.fullmatch(r"[\w.]+", old) and any(name.endswith("." + live) for name in names):
            yield live, old


def _transposed(model: PreTrainedModel, facts: Facts) -> Iterator[list[Any]]:
    """Stacks that files may hold transposed, each with the axis that has the hidden size."""
    endings = tuple(
        transform.target_patterns[0]
        for transform in saves.transforms_of(model)
        if _is_own(model, facts, transform)
        and any(getattr(one, "check_dims", False) for one in getattr(transform, "operations", ()))
    )
    if not endings or _has_base_part(facts):
        return
    config = model.config.get_text_config()
    key = f"{builds.path_of(model.config, config)}hidden_size"
    # The default sizes may be equal by chance.
    marked = builds.edited(model.config, {key: config.hidden_size + 64})
    other = builds.build(type(model), marked)
    stacks = {patterns.template(n): t for n, t in other.state_dict().items()} if other else {}
    for name, tensor in stacks.items():
        if name.endswith(endings):
            yield [name, tensor.shape.index(config.hidden_size + 64), key]


def spelling_facts(model: PreTrainedModel, facts: Facts, lookup: Lookup) -> Facts:
    """The class's own rules. A part whose rules do not hold here is taken out of `facts`."""
    result: Facts = {}
    if saves.transforms_of(model) or any(
        _has_rules(lookup(part), lookup) for part in facts["parts"]
    ):
        rows = _saved_rows(model, facts, set())
        result = _own_rules(rows, facts, lookup)
        result["aliases"] = list(dict.fromkeys(_aliases(model, facts, rows)))
    own = [
        n for n in model.state_dict() if not any(is_within(n, p["path"]) for p in facts["parts"])
    ]
    result["old_endings"] = list(_old_endings(model, own))
    result["transposed"] = list(_transposed(model, facts))
    return result


def _has_rules(facts: Facts, lookup: Lookup) -> bool:
    parts = facts.get("parts", ())
    return (
        "renames" in facts
        or "fusions" in facts
        or any(_has_rules(lookup(p), lookup) for p in parts)
    )
