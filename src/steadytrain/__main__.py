"""The `steadytrain` command: a demo that needs no download, and the export of adapters."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from steadytrain.core.errors import RunError


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="steadytrain", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="teach a small model a new kind of picture, on a CPU")
    demo.add_argument("--output_dir", type=Path, default=Path("demo-output"), help="default: %(default)s")
    export = commands.add_parser("export", help="write an adapter in the form that ComfyUI and A1111 load")
    export.add_argument("adapter", type=Path, help="an adapter file, an output folder or a checkpoint")
    export.add_argument("destination", type=Path, nargs="?", help="default: kohya/<name>.safetensors beside it")
    export.add_argument("--family", help="the base model's family, for an adapter that does not show it: sd, sdxl, sd3")
    options = parser.parse_args(arguments)

    # Importing torch takes seconds, which --help should not have to wait for.
    try:
        if options.command == "demo":
            from steadytrain.demo.run import run_demo

            run_demo(options.output_dir)
        else:
            from steadytrain.diffusion.export.kohya import export_adapter, kohya_file_name
            from steadytrain.diffusion.families.known import known_families

            folder = options.adapter if options.adapter.is_dir() else options.adapter.parent
            destination = options.destination or folder / kohya_file_name(folder)
            export_adapter(options.adapter, destination, list(known_families().values()), options.family)
            print(f"Wrote {destination}")
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
