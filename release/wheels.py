"""Builds wheels into a folder, with pins.txt beside them: wheels.py FOLDER PACKAGE..."""

import sys
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder


def main(folder: Path, packages: list[Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    pins = ["# Give this to pip as --constraint. It then takes none of these names from an index."]
    for package in packages:
        builder = WheelBuilder(str(package.resolve()))
        list(builder.build(directory=str(folder.resolve()), versions=["standard"]))
        pins.append(f"{builder.metadata.name}=={builder.metadata.version}")
    (folder / "pins.txt").write_text("\n".join([*pins, ""]), encoding="utf-8")
    print(f"Built {len(packages)} wheels. To install from them:\n")
    print(f"  pip install --find-links {folder} -c {folder / 'pins.txt'} 'agl[torch,langgraph]'")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(each) for each in sys.argv[2:]])
