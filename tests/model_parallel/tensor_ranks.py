"""Small models cut over tensor-parallel ranks by PyTorch, and ModelScope's files."""

import json
from pathlib import Path

import torch

from checks import assert_same_tensors, read_file


def random_weights(shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def cut(weights, cuts, ranks):
    """Each rank's state dict. `cuts` maps the end of a name to its axis and its sections."""

    def share(name, whole, rank):
        for ending, (axis, sections) in cuts.items():
            if name.endswith(ending):
                unit = whole.shape[axis] // sum(sections)
                pieces = whole.split([unit * section for section in sections], axis)
                return torch.cat([piece.chunk(ranks, axis)[rank] for piece in pieces], axis)
        return whole.clone()

    return [
        {name: share(name, whole, rank) for name, whole in weights.items()} for rank in range(ranks)
    ]


def rank_name(rank):
    return f"mp_rank_{rank:02}_model_states.pt"


def save_ranks(folder, states, **fields):
    """Bare state dicts, or with `fields`, as a trainer saves them."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for rank, state in enumerate(states):
        torch.save({"module": state, **fields} if fields else state, Path(folder, rank_name(rank)))
    return Path(folder)


def rank_files(folder):
    return sorted(Path(folder).rglob("mp_rank_*_model_states.pt"))


def saved_ranks(folder):
    """The state dicts of an input, which may hold more than ModelScope's loader allows."""
    roots = [
        torch.load(path, map_location="cpu", weights_only=False) for path in rank_files(folder)
    ]
    return [root.get("module", root) for root in roots]


def assert_ranks(folder, want):
    """Loads as ModelScope does, with weights_only=True."""
    files = rank_files(folder)
    assert want
    assert [path.name for path in files] == [rank_name(rank) for rank in range(len(want))]
    for path, state in zip(files, want, strict=True):
        root = read_file(path)
        assert_same_tensors(root.get("module", root), state)


def read_json(path):
    return json.loads(Path(path).read_text())


def write_json(path, value):
    Path(path).write_text(json.dumps(value))
    return path


def update_json(path, **changes):
    write_json(path, read_json(path) | changes)


# The cases that hold what ModelScope's own converter made of them, and for how many ranks.
UPSTREAM = [("ms_gpt3_tp1", 2), ("ms_gpt3_tp2", 4), ("ms_gpt3_tp4_module_fp16", 2)]


def upstream_ranks(cases, case, ranks):
    return saved_ranks(cases.folder / "megatron" / case / "expected" / f"upstream_tp{ranks}")


GLM_CUTS = {
    "word_embeddings.weight": (0, [1]),
    ("query_key_value.weight", "query_key_value.bias"): (0, [1, 1, 1]),
    ("dense_h_to_4h.weight", "dense_h_to_4h.bias"): (0, [1]),
    ("attention.dense.weight", "dense_4h_to_h.weight"): (1, [1]),
}


def glm_weights(hidden=12):
    shapes = {"word_embeddings.weight": (30, hidden)}
    for module, shape in {
        "input_layernorm": (hidden,),
        "attention.query_key_value": (3 * hidden, hidden),
        "attention.dense": (hidden, hidden),
        "mlp.dense_h_to_4h": (4 * hidden, hidden),
        "mlp.dense_4h_to_h": (hidden, 4 * hidden),
    }.items():
        shapes[f"transformer.layers.0.{module}.weight"] = shape
        shapes[f"transformer.layers.0.{module}.bias"] = shape[:1]
    return random_weights(shapes)
