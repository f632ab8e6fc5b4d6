"""Trains with the real DeepSpeed on CPU ranks, and saves each case with its right answers."""

import argparse
import itertools
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import torch.distributed as dist
from safetensors.torch import save_file

from recipes.zero.answers import live_state
from recipes.zero.engine import build_engine, build_trainer, train_step
from recipes.zero.launcher import fork_ranks
from recipes.zero.runs import RULES, RUNS, UNIVERSAL, Run

MAPPED = ("3d-pp2-tp2-dp2", "mpu-tp2-dp2-zero1", "pipe-pp2-dp2-zero1", "zero2-dp11")
# For get_state_for_rank: the target's degrees, the rank, and whether to strip the padding.
STATES = {
    "3d-pp2-tp2-dp2": [((2, 2, 2), (1, 0, 1), True)],
    "zero2-dp4-fused-adam": [((1, 1, 2), (0, 0, 1), True), ((1, 1, 1), (0, 0, 0), False)],
}


def _cuts_of(run: Run) -> dict:
    """What Megatron-DeepSpeed adds to the client state."""
    embedding = ["tied_modules.embed.word_embeddings.weight"]
    whole = [r"\d+.post_attention_layernorm", r"\d+.mlp.dense_4h_to_h.bias", r"\d+.(weight|bias)"]
    info = {
        "universal_checkpoint_version": 0.2,
        "vocabulary_parameter_patterns": embedding,
        "pipeline_replicated_parameter_patterns": embedding,
        "tp_replicated_parameter_patterns": whole,
        "parameter_with_row_parallelism_patterns": [r"\d+.mlp.dense_4h_to_h.weight"],
        "original_vocab_size": run.sizes[0],
        "padded_vocab_size": run.sizes[0],
    }
    return {"universal_checkpoint_info": info}


def _train_and_save(run, out):
    if run.model == "trainer":
        trainer = build_trainer(run, out, run.saves[-1])
        trainer.train()
        return trainer.model_wrapped
    engine = build_engine(run)
    while engine.global_steps < run.saves[-1]:
        train_step(engine, run)
        if engine.global_steps in run.saves:
            options = {} if run.saves_frozen else {"exclude_frozen_parameters": True}
            client_state = run.client_state | (_cuts_of(run) if run.like_megatron else {})
            engine.save_checkpoint(str(out), run.tag, client_state, **options)
    return engine


def _save_case(run, folder):
    # A pipeline without ZeRO records no names for its optimizer.
    has_names = run.stage > 0 or run.model != "pipeline"
    state = live_state(_train_and_save(run, folder / "input"), run, has_names)
    if dist.get_rank() == 0:
        for part, tensors in state.items():
            save_file(tensors, folder / "expected" / f"{part}.safetensors")


def _tag_folder(folder):
    return folder / "input" / (folder / "input" / "latest").read_text()


def _to_universal(source, folder):
    from deepspeed.checkpoint import ds_to_universal

    tag = _tag_folder(source)
    ds_to_universal.main(
        argparse.Namespace(
            input_folder=str(tag),
            output_folder=str(folder / "input" / f"{tag.name}_universal"),
            num_extract_workers=1,
            num_merge_workers=1,
            keep_temp_folder=False,
            strict=True,
            inject_missing_state=True,
        )
    )


def _tensors_in(tree, path=()):
    if isinstance(tree, dict | list | tuple):
        for key, sub in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _tensors_in(sub, (*path, str(key)))
    elif hasattr(tree, "shape"):
        yield "/".join(path), tree.detach().clone()


def _record_upstream_answers(folder, states):
    from deepspeed.checkpoint import ZeROCheckpoint, model_3d_desc

    def names(paths):
        return [Path(path).name for path in paths]

    zero = ZeROCheckpoint(str(_tag_folder(folder)))
    source = zero.get_src_pp_degree(), zero.get_src_tp_degree(), zero.get_src_dp_degree()
    axes = "pp", "tp", "dp"
    answers = {"source": dict(zip(axes, source, strict=True)), "files": names(zero.file_list)}
    answers |= {"targets": [], "refused": [], "states": []}
    for target in itertools.product(*(range(1, degree + 2) for degree in source)):
        try:
            zero.reshape(model_3d_desc(*target))
        except AssertionError:
            answers["refused"].append(",".join(map(str, target)))
            continue
        ranks = {
            ",".join(map(str, rank)): names(zero.get_files_for_rank(*rank))
            for rank in itertools.product(*map(range, target))
        }
        answers["targets"].append(dict(zip(axes, target, strict=True)) | {"ranks": ranks})
    for number, (target, rank, strip) in enumerate(states):
        zero.reshape(model_3d_desc(*target))
        state = zero.get_state_for_rank(*rank, [], strip)
        name = f"state-for-rank-{number}.safetensors"
        save_file(dict(_tensors_in(state)), folder / "expected" / name)
        asked = {"target": target, "rank": rank, "strip_tensor_paddings": strip, "tensors": name}
        counts = ("partition_count", "group_paddings")
        answers["states"].append(asked | {k: state["optimizer_state_dict"][k] for k in counts})
    (folder / "expected" / "file-maps.json").write_text(json.dumps(answers, indent=1))


def make_case(folder):
    name, described = folder.name, folder / "case.json"
    description = json.loads(described.read_text()) if described.exists() else {"about": name}
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "expected").mkdir(parents=True)
    if name in UNIVERSAL:
        source = folder.with_name(UNIVERSAL[name])
        shutil.copytree(source / "expected", folder / "expected", dirs_exist_ok=True)
        fork_ranks(_to_universal, 1, source=source, folder=folder)
    else:
        fork_ranks(_save_case, RUNS[name].world, run=RUNS[name], folder=folder)
    if name in MAPPED or name in STATES:
        fork_ranks(_record_upstream_answers, 1, folder=folder, states=STATES.get(name, []))
    description |= {
        "path": str(next(folder.rglob("latest*")).parent.relative_to(folder)),
        "real": True,
        "made_with": ", ".join(f"{one} {version(one)}" for one in ("deepspeed", "torch")),
    }
    if name in RULES:
        answers = (folder / "expected").rename(folder / "with-rules")
        (answers / "rules.json").write_text(json.dumps({"version": 1, "rules": RULES[name]}) + "\n")
        shutil.move(answers, folder / "expected" / answers.name)
        description["refuse"] = ["_proj.weight", "affine_map", "--rules"]
    for script in folder.rglob("zero_to_*.py"):
        script.unlink()
    described.write_text(json.dumps(description, indent=2) + "\n")


def main():
    known = [*RUNS, *UNIVERSAL]
    parser = argparse.ArgumentParser(description=__doc__, epilog="cases: " + ", ".join(known))
    parser.add_argument("out", type=Path, metavar="OUT", help="gets one folder per case")
    parser.add_argument("names", nargs="*", default=[], metavar="CASE", help="default: not old-*")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in args.names or [name for name in known if not name.startswith("old-")]:
        make_case(args.out.resolve() / name)


if __name__ == "__main__":
    main()
