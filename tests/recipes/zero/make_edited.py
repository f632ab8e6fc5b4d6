"""DeepSpeed cases that are other cases with files removed, added or cut. Needs only Python."""

import argparse
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from recipes.make_damaged import truncate


@dataclass(frozen=True)
class Edit:
    source: str
    # Globs in the case, of what to remove and of what to cut short.
    remove: tuple[str, ...] = ()
    cut: tuple[str, ...] = ()
    # A glob among all cases, of files to put into the tag folder.
    add: str | None = None
    latest: str | None = None
    description: dict = field(default_factory=dict)


def _bad(source, *refuse, **edits):
    return Edit(source, description={"refuse": list(refuse)}, **edits)


def _file(rank, kind):
    return f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"


TWO_TAGS = "zero3-dp2-two-tags"
EDITS = {
    "no-latest-one-tag": Edit("zero3-dp2-fp32", remove=("latest",)),
    "zero2-weights-only": Edit(
        "zero2-dp4-bf16",
        remove=("*optim_states.pt", "master.*", "optimizer.*"),
        description={"path": "input/global_step3"},
    ),
    "bad-missing-middle-rank": _bad(
        "zero3-dp4-bf16", _file(1, "optim"), remove=("*rank_1_*optim*",)
    ),
    "bad-missing-frozen-piece": _bad(
        "zero3-dp4-bf16", _file(2, "model"), remove=(_file(2, "model"),)
    ),
    "bad-missing-last-rank": _bad(
        "zero3-dp3-fp16-subgroups", "zero_pp_rank_2_mp_rank_00", remove=("*rank_2_*",)
    ),
    "bad-zero3-no-optimizer-files": _bad("zero3-dp2-fp32", "optim_states", remove=("*optim_*",)),
    "bad-truncated": _bad("zero3-dp2-fp32", _file(1, "optim"), cut=(_file(1, "optim"),)),
    "bad-mixed-steps": _bad(
        TWO_TAGS,
        "step",
        "zero_pp_rank_1",
        add=f"{TWO_TAGS}/input/global_step2/*rank_1_*optim*",
        remove=("global_step2",),
    ),
    "bad-stale-extra-rank": _bad(
        TWO_TAGS, "zero_pp_rank_2", add="zero3-dp12/input/*/*rank_2_*", remove=("global_step2",)
    ),
    "bad-no-latest-two-tags": _bad(
        "zero2-dp2-two-tags", "global_step9", "global_step10", remove=("latest",)
    ),
    "bad-latest-dangling": _bad("zero1-dp2-fp32", "global_step7", latest="global_step7"),
    "bad-pipe-missing-layer": _bad("pipe-pp2-dp2-zero1", "layer_02", remove=("layer_02*",)),
}


def make_case(folder, edit):
    described = folder / "case.json"
    about = json.loads(described.read_text())["about"] if described.exists() else folder.name
    shutil.rmtree(folder, ignore_errors=True)
    unanswered = ["expected"] if "refuse" in edit.description else []
    shutil.copytree(
        folder.with_name(edit.source),
        folder,
        ignore=shutil.ignore_patterns("file-maps.json", *unanswered, *edit.remove),
    )
    for file in folder.parent.glob(edit.add) if edit.add else ():
        shutil.copy(file, folder / "input" / (folder / "input" / "latest").read_text())
    for pattern in edit.cut:
        truncate(next(folder.rglob(pattern)), keep=0.6)
    if edit.latest:
        (folder / "input" / "latest").write_text(edit.latest)
    description = json.loads(described.read_text()) | {"about": about, "real": False}
    described.write_text(json.dumps(description | edit.description, indent=2) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="cases: " + ", ".join(EDITS))
    parser.add_argument("out", type=Path, metavar="OUT", help="has the cases of make_zero")
    parser.add_argument("names", nargs="*", default=[], metavar="CASE", help="default: all")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in EDITS]:
        parser.error(f"no such case: {', '.join(unknown)}")
    for name in args.names or EDITS:
        make_case(args.out / name, EDITS[name])


if __name__ == "__main__":
    main()
