"""What a checkpoint offers, and where in a job's state dict each part of it belongs.

Flat keys do not show where a prefix ends: "model.norm.weight" may be a weight's whole name, or
"norm.weight" under "model". So each part gets one root, chosen from all of the job's keys.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from reshard import _core
from reshard._errors import AmbiguousError, ReshardError
from reshard.dcp._tree import Found, Keys, Leaf, NumberedOptimizer, Tree, flat

#: The keys that a job asks for, each with its shape if it is a tensor.
Wanted = Mapping[str, list[int] | None]

#: Where jobs commonly keep the two state dicts. Any other key would have to be a guess.
MODEL_KEYS = ("model", "app.model", "")
OPTIMIZER_KEYS = ("optimizer", "optim", "app.optimizer", "app.optim", "")


class Part:
    """The model or the optimizer, and the roots at which a job may keep it."""

    def __init__(
        self, tree: Tree, option: str, given: str | None, own: Keys, usual: tuple[str, ...]
    ) -> None:
        self.tree = tree
        self.option = option
        self.path = own if given is None else tuple(filter(None, given.split(".")))
        self.roots = list(dict.fromkeys([flat(self.path), *(usual if given is None else ())]))

    def hits(self, keys: Collection[str]) -> dict[str, set[str]]:
        """For each root, the keys that this part would serve from there."""
        return {root: {key for key in keys if self.tree.find(key, root)} for root in self.roots}

    def with_tree(self, tree: Tree) -> "Part":
        other = copy.copy(self)
        other.tree = tree
        return other

    def most_fits(self, wanted: Wanted) -> tuple[int, int]:
        """How many keys this part would serve from its best root, and how many in their shape."""

        def count(root: str) -> tuple[int, int]:
            found = [
                (one, shape) for key, shape in wanted.items() if (one := self.tree.find(key, root))
            ]
            return len(found), sum(getattr(one, "shape", None) == shape for one, shape in found)

        return max(map(count, self.roots))

    def best_root(self, keys: Collection[str], others: Tree, prefers_own: bool) -> str:
        hits = self.hits(keys)
        best = max(self.roots, key=lambda root: len(hits[root]))
        is_own = best == self.roots[0]
        if is_own and prefers_own:
            return best
        rivals = [
            hits[root] for root in hits if root != best and len(hits[root]) == len(hits[best])
        ]
        for key in sorted(hits[best]):
            if any(key in rival for rival in rivals) or (not is_own and others.find(key)):
                raise AmbiguousError(
                    f"{key!r} fits two things in the checkpoint; say with {self.option} where "
                    'the state dict has that part ("" for its top)'
                )
        return best


@dataclass(frozen=True)
class Placement:
    """Each tree with its root, in order of precedence."""

    trees: list[tuple[Tree, str]]

    def find(self, key: str) -> Found | None:
        return next(filter(None, (tree.find(key, root) for tree, root in self.trees)), None)


class Contents:
    def __init__(
        self, checkpoint: _core.Checkpoint, model_key: str | None, optimizer_key: str | None
    ) -> None:
        #: A job that wants only the model is not stopped by it.
        self.optimizer_error: ReshardError | None = None
        try:
            trees = checkpoint.trees(True)
        except ReshardError as error:
            trees, self.optimizer_error = checkpoint.trees(False), error

        #: The optimizer's float32 copy of each weight that has one.
        self.masters: dict[Leaf, _core.Tensor] = {}
        model = Part(Tree([]), "model_key", model_key, trees["model_key"], MODEL_KEYS)
        optimizer = Part(
            Tree([]), "optimizer_key", optimizer_key, trees["optimizer_key"], OPTIMIZER_KEYS
        )
        #: Each part in every spelling. A published model has other names than the live one.
        self.models: list[Part] = []
        self._optimizers: list[Part] = []
        for weights, masters, state in trees["spellings"]:
            self.masters |= {
                leaf: masters[flat(path)] for path, leaf in weights if flat(path) in masters
            }
            self.models.append(model.with_tree(Tree(weights)))
            self._optimizers += map(optimizer.with_tree, (Tree(state), NumberedOptimizer(state)))
        self.optimizer = self._optimizers[0]
        self._others = Tree(trees["others"])
        self._parts = self.models[0], self.optimizer
        # Only a DCP has roots of its own, which mean here what they mean to torch's reader.
        self._prefers_own = checkpoint.format == "dcp"

    def leaves(self) -> Iterator[tuple[Keys, Leaf]]:
        """Each leaf by its path in the tree that the checkpoint stands for."""
        yield from self._others.leaves
        for part in self._parts:
            yield from (((*part.path, *path), leaf) for path, leaf in part.tree.leaves)

    def anywhere(self) -> Placement:
        """With every part at all of its roots, for as long as the job's keys are not known."""
        parts = *self._parts, *self.models[1:], *self._optimizers[1:]
        everywhere = [(part.tree, root) for part in parts for root in part.roots]
        return Placement([*everywhere, (self._others, "")])

    def placed_for(self, keys: Wanted) -> Placement:
        # The stored spelling wins a tie, and so do names against numbers.
        model = max(self.models, key=lambda part: part.most_fits(keys))
        optimizer = max(self._optimizers, key=lambda part: part.most_fits(keys))
        placed = [
            (part.tree, part.best_root(keys, self._others, self._prefers_own))
            for part in (model, optimizer)
        ]
        return Placement([*placed, (self._others, "")])

    def optimizer_tensors(self) -> set[_core.Tensor]:
        leaves = (leaf for part in self._optimizers for _, leaf in part.tree.leaves)
        return {leaf for leaf in leaves if isinstance(leaf, _core.Tensor)}

    def group_keys(self) -> list[str]:
        roots = self.optimizer.roots if self.optimizer.tree.leaves else []
        return [flat((root, "param_groups")) for root in roots]
