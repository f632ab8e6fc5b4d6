"""Packs folders of cases into the archives in tests/cases. Needs only Python.

The same files always give the same archive, so a diff means that a case has changed.
"""

import argparse
import tarfile
from pathlib import Path

ARCHIVES = Path(__file__).resolve().parent.parent / "cases"


def _without_owner_or_time(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    member.mode = 0o755 if member.isdir() else 0o644
    return member


def pack(family, archive):
    """Writes the folder `family` to `archive`, under its own name."""
    with tarfile.open(archive, "w:xz", format=tarfile.PAX_FORMAT, dereference=True) as tar:
        # tarfile visits each folder in sorted order.
        tar.add(family, arcname=family.name, filter=_without_owner_or_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="+", type=Path, help="folders of cases, such as fsdp/")
    parser.add_argument("--out", type=Path, default=ARCHIVES, help="where the archives go")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for family in map(Path.resolve, args.families):
        archive = args.out / f"{family.name}.tar.xz"
        pack(family, archive)
        print(archive)


if __name__ == "__main__":
    main()
